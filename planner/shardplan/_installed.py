"""Which torch, FBGEMM and TorchRec are installed, whether they go together, and what mends them.

Only package metadata is read, so this still answers when the runtime cannot be imported.
"""

import ctypes
import importlib.metadata
import importlib.util
import re
import shlex
import sys
from dataclasses import dataclass

CPU_FBGEMM = "fbgemm-gpu-cpu"
CUDA_FBGEMM = "fbgemm-gpu"
# Every one of these unpacks into `fbgemm_gpu/`, so that two overwrite each other's files.
_FBGEMM_BUILDS = (CPU_FBGEMM, CUDA_FBGEMM, "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu")

# FBGEMM and TorchRec share a release number, and each release is built for one torch.
_TORCH_BY_RELEASE = {"1.8": "2.13.0", "1.9": "2.14.1"}
_DEFAULT_RELEASE = {CPU_FBGEMM: "1.8", CUDA_FBGEMM: "1.9"}

_MODULES = ("torch", "fbgemm_gpu", "torchrec", "numba", "grpc", "grpc_health", "cryptography")
_OWN_NEEDS = ("numba>=0.68", "grpcio>=1.74", "grpcio-health-checking>=1.74", "cryptography>=42")
# TorchRec requires FBGEMM's CUDA build. Beside the CPU build it goes in without its
# requirements, and these are the others.
_TORCHREC_NEEDS = ("pyre-extensions", "tensordict", "torchmetrics==1.0.3", "tqdm")


@dataclass(frozen=True, kw_only=True)
class Installation:
    """The installed versions; None or empty where a package has no metadata."""

    torch: str | None
    torchrec: str | None
    numba: str | None
    fbgemm: dict[str, str]
    missing: tuple[str, ...]
    has_driver: bool

    @classmethod
    def installed(cls) -> "Installation":
        return cls(
            torch=_version("torch"),
            torchrec=_version("torchrec"),
            numba=_version("numba"),
            fbgemm={build: found for build in _FBGEMM_BUILDS if (found := _version(build))},
            missing=tuple(filter(_absent, _MODULES)),
            has_driver=_has_nvidia_driver(),
        )

    def fault(self) -> str | None:
        """Why the runtime cannot work here, where the metadata shows it."""
        if self.missing:
            verb = "is" if len(self.missing) == 1 else "are"
            return f"{', '.join(self.missing)} {verb} not installed"
        if list(self.fbgemm) == [CUDA_FBGEMM] and not self.has_driver:
            return f"{CUDA_FBGEMM} is FBGEMM's CUDA build, and there is no NVIDIA driver"
        torch = _series(self.torch)
        for name, version in (*self.fbgemm.items(), ("torchrec", self.torchrec)):
            needed = _torch_series_for(version)
            if torch and needed and torch != needed:
                return f"{name} {version} goes with torch {needed}, but torch is {self.torch}"
        return None

    def clash(self) -> str | None:
        """Names the FBGEMM builds that share one folder. `pip check` does not notice them."""
        if len(self.fbgemm) < 2:
            return None
        builds = " and ".join(f"{build} {version}" for build, version in self.fbgemm.items())
        return f"{builds} are installed together, and overwrite each other's files"

    def clash_advice(self) -> str | None:
        clash = self.clash()
        return clash and f"{clash}. To mend it, run:\n  {self.cure()}"

    def is_tested(self) -> bool:
        return _series(self.torchrec) in _TORCH_BY_RELEASE

    def cure(self) -> str:
        """One shell command that gives a working runtime, keeping a torch that can be kept."""
        pip = f"{shlex.quote(sys.executable)} -m pip"
        cuda = self.has_driver and not (self.torch or "").endswith("+cpu")
        build = CUDA_FBGEMM if cuda else CPU_FBGEMM
        kept = [
            r for r, torch in _TORCH_BY_RELEASE.items() if _series(torch) == _series(self.torch)
        ]
        release = kept[0] if kept else _DEFAULT_RELEASE[build]
        torch = (
            [] if kept and "torch" not in self.missing else [f"torch=={_TORCH_BY_RELEASE[release]}"]
        )
        packages = shlex.join([*torch, f"{build}=={release}.*", *_OWN_NEEDS, *_TORCHREC_NEEDS])
        steps = [f"install {packages}", f"install --no-deps 'torchrec=={release}.*'"]
        if self.fbgemm:
            # pip would take a build whose files another has overwritten or removed for intact.
            steps.insert(0, f"uninstall -y {' '.join(self.fbgemm)}")
        return " && ".join(f"{pip} {step}" for step in steps)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _absent(module: str) -> bool:
    # An uninstall can leave an empty folder, which imports as a namespace without an origin.
    spec = importlib.util.find_spec(module)
    return spec is None or spec.origin is None


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _series(version: str | None) -> str | None:
    found = re.match(r"\d+\.\d+", version or "")
    return found[0] if found else None


def _torch_series_for(version: str | None) -> str | None:
    """The torch series for a version of FBGEMM or TorchRec. Release 1.N goes with torch 2.(N+5).
    Nightly and source builds are not judged."""
    release = re.fullmatch(r"1\.(\d+)\.\d+(\+(cpu|cu\d+))?", version or "")
    return f"2.{int(release[1]) + 5}" if release else None
