"""A published change: new rows of one table, in a file of its own.

The file has a line with the SHA-256 of all that follows, a line of JSON, the ids as int64, and the
whole rows in the checkpoint's type. The JSON names the digest of the version before, so a digest
stands for everything that was published up to it. The ids are the model's own, not stored rows.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from shardplan import WeightsError
from shardplan._documents.write import replacing, sync_folder
from shardplan_torch._store.file_format import Version
from shardplan_torch._store.folder import change_file, changes_in


class Change(NamedTuple):
    """What takes a checkpoint from its `parent` digest to `version`. The ids rise."""

    version: Version
    parent: str
    module: str
    table: str
    ids: torch.Tensor
    rows: torch.Tensor


def write_change(
    folder: Path,
    lineage: str,
    last: Version,
    module: str,
    table: str,
    ids: torch.Tensor,
    rows: torch.Tensor,
) -> Version:
    """Writes the version after `last`, durably, and gives it. The caller has locked the folder."""
    fields = {"version": last.number + 1, "parent": last.digest, "module": module, "table": table}
    header = json.dumps(fields | {"shape": rows.shape}).encode()
    body = b"".join([header, b"\n", ids.numpy().astype("<i8").tobytes(), rows.numpy().tobytes()])
    version = Version(last.number + 1, hashlib.sha256(body).hexdigest())
    if not change_file(folder, lineage, last.number).exists():  # it is the first in its folder
        changes_in(folder, lineage).mkdir(exist_ok=True)
        sync_folder(folder)
    with replacing(change_file(folder, lineage, version.number)) as file:
        file.write(b"\n".join([version.digest.encode(), body]))
    return version


def read_change(path: Path) -> Change | None:
    """None if there is no such file."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise change_error(path, f"cannot be read: {error.strerror}") from None
    digest, _, body = content.partition(b"\n")
    if hashlib.sha256(body).hexdigest().encode() != digest:
        raise change_error(path, "is damaged: it fails its checksum")
    header, _, data = body.partition(b"\n")
    fields = json.loads(header)
    if fields["version"] != int(path.name):
        raise change_error(path, f"is damaged: it holds version {fields['version']}")
    ids = np.frombuffer(data, "<i8", fields["shape"][0])
    rows = np.frombuffer(data, np.uint8, offset=ids.nbytes).reshape(fields["shape"])
    return Change(
        Version(fields["version"], digest.decode()),
        fields["parent"],
        fields["module"],
        fields["table"],
        torch.from_numpy(ids.copy()),
        torch.from_numpy(rows.copy()),
    )


def digest_in(path: Path) -> str | None:
    """The digest that a change's file claims, if it can be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.readline(100).strip().decode(errors="replace")
    return None


def change_error(path: Path, problem: str) -> WeightsError:
    return WeightsError(
        f"change {int(path.name)} of the checkpoint, {path}, {problem}. No later change can be "
        "applied: restore that file from a copy, or save a new checkpoint"
    )
