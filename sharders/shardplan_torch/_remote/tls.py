"""The identities that a launcher or a worker holds now, as their files change."""

import math
import shlex
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from cryptography import x509

from shardplan import InvalidRequestError, ShardplanError, WeightsError
from shardplan_torch._bucket.place import Place
from shardplan_torch._remote.notes import Notes
from shardplan_torch._replica.owner import Owner
from shardplan_torch._store.bucket_storage import storage_at
from shardplan_torch._store.credentials import (
    Identities,
    Identity,
    checked_identity,
    read_credentials,
)
from shardplan_torch._store.folder import root_of

#: A folder with `FILES`; None for the credentials in the folder of weights; False for plain text.
Tls = Path | Literal[False] | None
#: As cert-manager names them, in the order of `Identity`.
FILES = "tls.key", "tls.crt", "ca.crt"
PLAIN_TEXT = Identity(b"", b"", b"")

_REREAD_S, _REREAD_IN_BUCKET_S = 0.5, 4.0
# Processes see a renewal, or a link that is switched, at different moments.
_OVERLAP_S = 10.0


class Credentials:
    """Rereads the files in a thread of its own, and keeps what it has while they cannot be read."""

    def __init__(self, tls: Tls, folder: Place | None) -> None:
        self._tls, self._folder = tls, folder
        self._owner, self._notes = Owner(), Notes()
        self._identities, self._is_local = self._read(), tls is not None or isinstance(folder, Path)
        if tls is not False:
            self._owner.start(self._reread, _REREAD_S if self._is_local else _REREAD_IN_BUCKET_S)

    def current(self) -> tuple[Identity, ...]:
        """The identities that count now, the newest first."""
        now = time.time()
        return tuple(identity for identity, until in self._identities.items() if until > now)

    def close(self) -> None:
        self._owner.stop()

    def reread(self) -> None:
        """Reads the files again at once, but without waiting for a bucket."""
        self._reread() if self._is_local else self._owner.wake()

    def _reread(self) -> None:
        with self._owner.turn:
            try:
                found, now = self._read(), time.time()
            except ShardplanError as error:
                self._notes.warn(f"keeping the credentials as they were: {error}")
                return
            for identity, until in self._identities.items():
                if until > now:
                    found.setdefault(identity, min(until, now + _OVERLAP_S))
            self._identities = found

    def _read(self) -> Identities:
        if self._tls is False:
            return {PLAIN_TEXT: math.inf}
        if self._tls is not None:
            identity = _teams_own(self._tls)
            if fault := validity_fault(x509.load_pem_x509_certificate(identity.certificate)):
                self._notes.warn(f"the certificate in {self._tls} {fault}")
            return {identity: math.inf}
        assert self._folder is not None
        if not (found := read_credentials(storage_at(root_of(self._folder)))):
            raise WeightsError(
                f"{self._folder} has no credentials, by which launchers and workers know each "
                f"other. `shardplan credentials {shlex.quote(str(self._folder))}` makes them. Do "
                "that once, and copy them to any copies of the folder"
            )
        return found


def validity_fault(certificate: x509.Certificate) -> str | None:
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if (now := datetime.now(UTC)) < first:
        return f"is not valid until {first.isoformat()}"
    return f"expired at {last.isoformat()}" if now > last else None


def _teams_own(folder: Path) -> Identity:
    try:
        return checked_identity(*((folder / name).read_bytes() for name in FILES))
    except OSError as error:
        problem = f"cannot read {error.filename}: {error.strerror}"
    except ValueError as error:
        problem = f"in {folder}, {error}"
    raise InvalidRequestError.at("tls", f"{problem}. It needs ca.crt, tls.crt and tls.key")
