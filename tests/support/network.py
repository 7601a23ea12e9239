"""What stands between a launcher and a worker on loopback: forwarders, authorities and raw gRPC."""

import socket
import socketserver
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Thread

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

PEM = serialization.Encoding.PEM


def host_and_port(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


@contextmanager
def forwarder(*targets):
    """Passes TCP on to each target in turn. It has an `address`, counts its `connections`, and
    keeps what comes back in `answered`."""

    def pump(source, sink, is_answer):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_answer:
                    server.answered += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def attend(outer, *_):
        server.connections += 1
        target = targets[server.connections % len(targets)]
        with suppress(OSError), socket.create_connection(host_and_port(target)) as inner:
            for end in (inner, outer):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Thread(target=pump, args=(outer, inner, False), daemon=True).start()
            pump(inner, outer, True)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), attend)
    server.daemon_threads, server.connections = True, 0
    server.address, server.answered = "{}:{}".format(*server.server_address), bytearray()
    Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        yield server
        server.shutdown()


class Authority:
    """A team's own, which writes the files that cert-manager does."""

    def __init__(self, name="team"):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.pem = self._signed(self.name, self.key, 9, x509.BasicConstraints(True, None))

    def issue(self, folder, name="workers.ranker.svc", days=9, with_rsa=False, uses=None):
        """Each file is replaced in one step, and not all three."""
        key = rsa.generate_private_key(65537, 2048) if with_rsa else type(self)().key
        form = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        files = {"ca.crt": self.pem, "tls.key": key.private_bytes(PEM, *form)}
        more = [x509.ExtendedKeyUsage(uses)] if uses else []
        files["tls.crt"] = self._signed(x509.Name([]), key, days, names, *more)
        Path(folder).mkdir(exist_ok=True)
        for file, content in files.items():
            (folder / "new").write_bytes(content)
            (folder / "new").replace(folder / file)
        return folder

    def _signed(self, subject, key, days, *extensions):
        now, serial = datetime.now(UTC), x509.random_serial_number()
        validity = now - timedelta(9), now + timedelta(days)
        builder = x509.CertificateBuilder(self.name, subject, key.public_key(), serial, *validity)
        for extension in extensions:
            builder = builder.add_extension(extension, True)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)


def channel_to(address, folder, trusting=None):
    """As any gRPC client would open it, with a folder's credentials.pem."""
    own, theirs = ((x / "credentials.pem").read_bytes() for x in (folder, trusting or folder))
    name = x509.load_pem_x509_certificate(theirs).subject.rfc4514_string().removeprefix("CN=")
    options = [("grpc.ssl_target_name_override", name), ("grpc.use_local_subchannel_pool", 1)]
    options += [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(theirs, own, own), options)
