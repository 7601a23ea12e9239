"""The S3 server that `.ci/minio` starts, behind a proxy that counts requests and makes faults."""

import http.client
import os
import secrets
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

ENDPOINT = os.environ.get("SHARDPLAN_TEST_S3")


def variables(endpoint):
    """The credentials are static, so nothing asks a metadata service for any."""
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "shardplan-test")
    return keys | {"AWS_ENDPOINT_URL": endpoint}


def new_url(name="folder"):
    return f"s3://models/{secrets.token_hex(8)}/{name}"


def store_of(url):
    """The library's own view of a folder, past any proxy."""
    from obstore.store import S3Store

    keys = dict.fromkeys(["access_key_id", "secret_access_key"], "shardplan-test")
    return S3Store.from_url(url, endpoint=ENDPOINT, client_options={"allow_http": True}, **keys)


def upload(local, url):
    """A folder's files, as `aws s3 sync` puts them."""
    store = store_of(url)
    for path in sorted(path for path in Path(local).rglob("*") if path.is_file()):
        store.put(str(path.relative_to(local)), path)
    return url


def keys_in(url):
    return sorted(each["path"] for each in store_of(url).list().collect())


class Exchange(NamedTuple):
    method: str
    path: str
    status: int
    size_bytes: int  # of the answer


class Proxy(ThreadingHTTPServer):
    """`fault(request, send)` may stand between a request and the server. `send()` gives the
    answer's status, headers and body. `fault` gives those too, or None to hang up."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.exchanges, self.fault = [], None

    def downloaded(self, part=""):
        """The bytes from keys that have this part, since the last call."""
        taken, self.exchanges = self.exchanges, []
        return sum(x.size_bytes for x in taken if x.method == "GET" and part in x.path)


@contextmanager
def proxy():
    with Proxy() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def send():
            upstream = http.client.HTTPConnection(ENDPOINT.removeprefix("http://"))
            upstream.request(self.command, self.path, body, dict(self.headers))
            with upstream.getresponse() as answer:
                return answer.status, answer.getheaders(), answer.read()

        fault = self.server.fault
        if (answer := fault(self, send) if fault else send()) is None:
            self.close_connection = True
            return
        status, headers, content = answer
        self.server.exchanges.append(Exchange(self.command, self.path, status, len(content)))
        own = {k: v for k, v in headers if k.lower() not in ("transfer-encoding", "connection")}
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | own).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
