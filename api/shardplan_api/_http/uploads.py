"""The receiving of request bodies, within limits on size, time and total memory."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from shardplan import ServiceError
from shardplan._documents.limits import MAX_BODY_BYTES

_MAX_ARRIVING_BYTES = 512 << 20
_UPLOAD_S = 60


class Uploads:
    """The receiver of all request bodies. It counts the bytes that are arriving at one time."""

    def __init__(self) -> None:
        self._arriving_bytes = 0

    async def receive(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_S):
                async for chunk in request.stream():
                    _check_size(len(body) + len(chunk))
                    if self._arriving_bytes + len(chunk) > _MAX_ARRIVING_BYTES:
                        raise ServiceError("Too many large bodies are arriving.", code="busy")
                    body += chunk
                    self._arriving_bytes += len(chunk)
            return bytes(body)
        except (TimeoutError, ClientDisconnect):
            raise ServiceError(
                f"The body was cut short, or took over {_UPLOAD_S} s to arrive.",
                code="upload_timeout",
            ) from None
        finally:
            self._arriving_bytes -= len(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ServiceError(
            f"The body is past the limit on body size, which is {MAX_BODY_BYTES >> 20} MiB.",
            code="too_large",
        )
