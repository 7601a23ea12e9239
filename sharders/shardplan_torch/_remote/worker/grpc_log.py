"""Turns what gRPC prints of failed connections into a short log, in plain words.

gRPC's core tells Python nothing of a connection that never got as far as a call. It only prints a
line for each, on standard error, so a stranger could fill a disk.
"""

import faulthandler
import os
import re
import sys
from threading import Thread

from shardplan_torch._remote.notes import Notes

_GRPC_LINE = re.compile(r"([IWEF])\d{4} [\d:.]+ +\d+ (\w+\.(?:cc|h)):\d+\] (.*)")
_CAUSES = {
    "expired|not yet valid": "its certificate has expired, or is not valid yet",
    "purpose": "its certificate does not allow `client auth`",
    "CERTIFICATE_VERIFY_FAILED": "it has the credentials of another folder, or another authority",
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it showed no certificate",
    "WRONG_VERSION_NUMBER|HTTP_REQUEST": "it speaks plain text, which needs --insecure here",
    "Handshake failed": "its TLS handshake failed",
}
_NO_NEWS = "No match found for server name|is not suitable for production|absl::InitializeLog"


def take_over_grpc_log() -> None:
    """Routes what gRPC prints into our log. Call it before gRPC's first use, in a process that is
    only a worker. GRPC_VERBOSITY turns it off."""
    if os.environ.get("GRPC_VERBOSITY", "NONE") != "NONE":
        return
    os.environ["GRPC_VERBOSITY"] = "INFO"
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    faulthandler.enable()  # what a library prints as it crashes would stay in the pipe
    printed, pipe = os.pipe()
    os.set_blocking(pipe, False)  # a flood loses lines, and holds nothing up
    os.dup2(pipe, 2)
    os.close(pipe)
    Thread(target=_relay, args=[printed], name="shardplan: gRPC's log", daemon=True).start()


def _relay(printed: int) -> None:
    notes = Notes()
    with open(printed, errors="replace") as lines:
        for line in lines:
            if re.search(_NO_NEWS, line):
                continue
            if not (found := _GRPC_LINE.match(line)):
                sys.stderr.write(line)
            elif cause := next((x for sign, x in _CAUSES.items() if re.search(sign, line)), None):
                notes.warn(f"refused a connection: {cause}")
            elif found[1] != "I":
                notes.warn(f"{found[2]}: {re.sub(r'[0-9]{4,}', 'N', found[3])[:200]}")
