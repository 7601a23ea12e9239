"""Opens a gRPC channel on which both sides have proved who they are, or says why it cannot."""

import os
import socket
import ssl
from collections.abc import Sequence
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID
from pydantic import ValidationError

from shardplan_torch._remote.address import Address
from shardplan_torch._remote.tls import PLAIN_TEXT, Credentials, validity_fault
from shardplan_torch._remote.wire import GREET, SERVICE, Greeting, RefusedError
from shardplan_torch._store.credentials import Identity

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's back-off
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
)
_LEAST_PATIENCE_S = 5.0
# gRPC tells these apart only in its text.
_NO_TCP, _OTHER_NAME, _UNTRUSTED = "connect to remote host", "Hostname Verif", "CERTIFICATE_VERIFY"


class OpenChannel(NamedTuple):
    """An open channel, the identity that the other side took, and its reply to the greeting."""

    channel: grpc.Channel
    identity: Identity
    reply: bytes


def cause_of(error: Exception) -> str:
    """The last and plainest part of an error's text."""
    if isinstance(error, grpc.RpcError):
        return _last_part(error.details() or error.code().name)
    return (isinstance(error, OSError) and error.strerror) or str(error)


def refused_at(address: Address, cause: object) -> str:
    return f"refused at the handshake with {address}: {cause}"


def connect(
    address: Address,
    names: Sequence[str],
    credentials: Credentials,
    greeting: Greeting,
    timeout_s: float,
) -> OpenChannel:
    """Opens a channel to a numeric address, and greets the other side. The certificate there must
    have one of `names`, or of our own.

    Raises `OSError` if nobody answers, and `RefusedError` if somebody does and will not do.
    """
    timeout_s = max(timeout_s, _LEAST_PATIENCE_S)
    try:
        return _try_each(address, names, credentials.current(), greeting, timeout_s)
    except _UnexplainedError:
        credentials.reread()
    # Now that somebody is known to listen, a second failure is not that of a forwarder with no
    # worker behind it yet.
    theirs = _knock(address, (identities := credentials.current())[0], timeout_s)
    try:
        return _try_each(address, names, identities, greeting, timeout_s)
    except _UnexplainedError as error:
        raise RefusedError(_likely_cause(str(error), identities, theirs, names)) from None


class _UnexplainedError(Exception):
    """A connection was made, and closed or given up before any reply."""


def _try_each(
    address: Address,
    names: Sequence[str],
    identities: Sequence[Identity],
    greeting: Greeting,
    timeout_s: float,
) -> OpenChannel:
    failures = {}
    for identity in identities:
        for name in dict.fromkeys([*identity.names, *names]):
            channel = _channel(address, identity, name)
            try:
                greet = channel.unary_unary(f"/{SERVICE}/{GREET}")
                reply = greet(greeting.model_dump_json().encode(), timeout=timeout_s)
                Greeting.model_validate_json(reply)
                return OpenChannel(channel, identity, reply)
            except (grpc.RpcError, ValidationError) as error:
                channel.close()
                failures[identity] = _text_of(error)
            if _OTHER_NAME not in failures[identity]:
                break
    # That one identity is not trusted says nothing if another's attempt was only cut off.
    raise _UnexplainedError(min(failures.values(), key=lambda failure: _UNTRUSTED in failure))


def _text_of(error: Exception) -> str:
    """An error's text. Raises unless it is worth another try, with another identity or name."""
    if not isinstance(error, grpc.RpcError) or error.code() is grpc.StatusCode.UNIMPLEMENTED:
        raise RefusedError("it is not shardplan") from None
    if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
        raise RefusedError(error.details()) from None
    if _NO_TCP in error.details():
        raise ConnectionRefusedError(cause_of(error)) from None
    if error.code() is not grpc.StatusCode.UNAVAILABLE:
        raise ConnectionError(cause_of(error)) from None
    return str(error.details())


def _last_part(details: str) -> str:
    return details.removesuffix(": OK").rpartition(": ")[2]


def _channel(address: Address, identity: Identity, name: str) -> grpc.Channel:
    target = f"ipv{6 if ':' in address.host else 4}:{address}"
    if identity is PLAIN_TEXT:  # a mesh routes by the name
        authority = str(Address(name, address.port))
        return grpc.insecure_channel(target, [*_OPTIONS, ("grpc.default_authority", authority)])
    proof = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
    return grpc.secure_channel(target, proof, [*_OPTIONS, ("grpc.ssl_target_name_override", name)])


def _knock(address: Address, identity: Identity, timeout_s: float) -> x509.Certificate | None:
    """The other side's certificate, or None if it answers in plain text. Nothing is sent.

    gRPC hangs up on a certificate that it does not trust before it has shown its own. This shows
    it, so that the other side can log who it was.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if identity is not PLAIN_TEXT:
        with open(os.memfd_create("identity"), "wb", 0) as file:  # `ssl` reads only files
            file.write(identity.key + identity.certificate)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    try:
        with context.wrap_socket(socket.create_connection(address, timeout_s)) as secured:
            return x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
    except ssl.SSLError as error:
        if error.reason not in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise ConnectionError("it closed the connection") from None
    return None


def _likely_cause(
    failure: str, held: Sequence[Identity], theirs: x509.Certificate | None, names: Sequence[str]
) -> str:
    """The likely cause of a connection that failed with no explanation. Raises if nothing is wrong
    with either side, as at a mesh that has no worker yet."""
    own = held[0]
    both = "Both sides must ask for that, with --insecure and tls=False, or neither"
    if theirs is None:
        if own is PLAIN_TEXT:
            raise ConnectionError(_last_part(failure))
        return f"it speaks plain text. {both}. Or else it is a shardplan from before 0.3"
    if own is PLAIN_TEXT:
        return f"it speaks TLS, and this process plain text. {both}"
    ours = [x509.load_pem_x509_certificate(identity.certificate) for identity in held]
    if fault := validity_fault(ours[0]):
        return f"this process's certificate {fault}"
    if fault := validity_fault(theirs):
        return f"its certificate {fault}"
    if _OTHER_NAME in failure:
        return f"its certificate has none of the names {', '.join([*names, *own.names])}"
    if _UNTRUSTED in failure and own.certificate == own.authority:
        return (
            "it has other credentials: those of another folder, or from before a rotation. Both "
            "sides need the same credentials.pem, or the same authority through --tls and tls="
        )
    if _UNTRUSTED in failure:
        issuer = theirs.issuer.rfc4514_string()
        return f"its certificate, from {issuer}, is of another authority: {_last_part(failure)}"
    uses = (x.value for x in ours[0].extensions if isinstance(x.value, x509.ExtendedKeyUsage))
    if any(ExtendedKeyUsageOID.CLIENT_AUTH not in listed for listed in uses):
        return "this process's certificate lacks the usage `client auth`"
    if all(certificate.issuer != theirs.issuer for certificate in ours):
        return f"it does not trust this process's authority, {ours[0].issuer.rfc4514_string()}"
    raise ConnectionError(_last_part(failure))
