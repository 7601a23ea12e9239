"""The planner's fingerprint, which keeps one version from giving another's stored answers."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import shardplan


def planner_fingerprint() -> str:
    """A digest of the planner's code, its hardware figures and its solvers' versions.

    The version number alone would miss a change between two installs from git.
    """
    root = Path(shardplan.__file__).parent
    digest = hashlib.sha256(repr([version(p) for p in ("shardplan", "highspy", "numpy")]).encode())
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.json")]):
        digest.update(path.relative_to(root).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
