"""A folder's credentials: the key and certificate by which its launchers and workers know each
other. Whoever can read them is a member of the fleet.

The file has a private key and its self-signed certificate, as PEM. Each earlier pair follows, after
a line that says until when it still counts.
"""

import math
import re
import secrets
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from shardplan import WeightsError
from shardplan_torch._store.storage import Storage

CREDENTIALS = "credentials.pem"

_RETIRED = "# Retired, and valid until "
_PEM = serialization.Encoding.PEM
# The first is early enough for any clock, and the second is how RFC 5280 says "never".
_VALIDITY = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Identity(NamedTuple):
    """What one side of a connection shows, and whom it trusts, as PEM."""

    key: bytes
    certificate: bytes  # and then those of any intermediate authorities
    authority: bytes
    names: tuple[str, ...] = ()  # in its certificate


#: Identities, the newest first, each with the time until which it counts, in seconds since 1970.
Identities = dict[Identity, float]


@lru_cache(16)
def checked_identity(key: bytes, certificate: bytes, authority: bytes) -> Identity:
    """Checks a key and its certificates. Raises a `ValueError` that says what is wrong with
    them."""
    try:
        private = serialization.load_pem_private_key(key, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("the key is no PEM private key, or has a password") from None
    chain, roots = _certificates(certificate, "certificate"), _certificates(authority, "authority")
    if chain[0].public_key() != private.public_key():
        raise ValueError("the key does not go with the certificate")
    own = (x.value for x in chain[0].extensions if isinstance(x.value, x509.SubjectAlternativeName))
    names = [str(x.value) for xs in own for x in xs if isinstance(x, x509.DNSName | x509.IPAddress)]
    return Identity(_key_pem(private), _pem(chain), _pem(roots), tuple(names))


def new_identity() -> Identity:
    """Makes a key and its certificate. Its name is its own, so a worker that holds several can tell
    which one a launcher has."""
    key, name = ec.generate_private_key(ec.SECP256R1()), f"{secrets.token_hex(8)}.shardplan"
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate = (
        x509.CertificateBuilder(
            subject, subject, key.public_key(), x509.random_serial_number(), *_VALIDITY
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(_PEM)
    )
    return Identity(_key_pem(key), certificate, certificate, (name,))


def read_credentials(storage: Storage) -> Identities:
    """A folder's identities, which are empty if it has none."""
    if (data := storage.read(CREDENTIALS, 0, 1 << 20)) is None:
        return {}
    newest, *others = re.split(rb"%b(\S+)" % _RETIRED.encode(), data)
    try:
        ends = [datetime.fromisoformat(x.decode()).timestamp() for x in others[::2]]
        pairs = zip([newest, *others[1::2]], [math.inf, *ends], strict=True)
        return {_own_identity(pem): until for pem, until in pairs}
    except ValueError as error:
        raise DamagedCredentialsError(
            f"{storage.root / CREDENTIALS} is damaged: {error}. Restore it from a copy, or "
            "replace it with `shardplan credentials --rotate`"
        ) from None


def make_credentials(storage: Storage) -> bool:
    """Gives a folder credentials unless it has some, and says whether it did."""
    return storage.create(CREDENTIALS, [_encoded({new_identity(): math.inf})])


def rotate_credentials(storage: Storage, grace_s: float) -> None:
    """The earlier ones count for `grace_s` more at most. Those that have ended stay listed until
    the next rotation, which tells running processes to give them up at once."""
    now = time.time()
    try:
        earlier = read_credentials(storage)
    except DamagedCredentialsError:
        earlier = {}
    kept = {x: min(until, now + grace_s) for x, until in earlier.items() if until > now}
    storage.write(CREDENTIALS, [_encoded({new_identity(): math.inf} | kept)])


class DamagedCredentialsError(WeightsError):
    """The credentials' file can be read, and is not what was written."""


@lru_cache(16)  # it is read twice a second
def _own_identity(pem: bytes) -> Identity:
    certificate = _pem(_certificates(pem, "certificate")[:1])
    return checked_identity(pem, certificate, certificate)


def _encoded(identities: Identities) -> bytes:
    parts = [b"# Whoever can read this file can read every row from this folder's workers.\n"]
    for identity, until in identities.items():
        if until < math.inf:
            parts.append(f"{_RETIRED}{datetime.fromtimestamp(until, UTC).isoformat()}\n".encode())
        parts += identity.key, identity.certificate
    return b"".join(parts)


def _certificates(pem: bytes, what: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        raise ValueError(f"the {what} is no PEM certificate") from None


def _pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def _key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
