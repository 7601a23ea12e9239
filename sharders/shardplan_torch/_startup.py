"""Loads torch, FBGEMM and TorchRec in the order that keeps the kernels fast, or says what to do."""

import ctypes
import gc
import importlib
import os
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from shardplan import SetupError
from shardplan._installed import Installation


def load_runtime() -> None:
    stack = Installation.installed()
    if fault := stack.fault():
        raise SetupError(_advice(fault, stack))
    try:
        with _no_garbage_collection():
            _import_in_order()
            numba = importlib.import_module("numba")
    except Exception as error:
        _check_temporary_folder()
        # A library that fails to load raises whatever its loader met first.
        cause = stack.clash() or "the installed packages do not load"
        raise SetupError(_advice(f"{cause} ({type(error).__name__}: {error})", stack)) from error
    if numba.config.DISABLE_JIT:
        raise SetupError("shardplan's lookups are compiled by Numba: unset NUMBA_DISABLE_JIT")
    for problem in filter(None, (stack.clash_advice(), slow_kernels())):
        warnings.warn(problem, RuntimeWarning, stacklevel=3)


def cuda_devices() -> list[str]:
    cuda = sys.modules["torch"].cuda
    return [cuda.get_device_name(index) for index in range(cuda.device_count())]


def import_order_matters() -> bool:
    """Whether this torch gives the slow kernels to a program that imports TorchRec first."""
    return bool(sys.modules["torch"].version.cuda) and "libc10" not in os.getenv("LD_PRELOAD", "")


def slow_kernels() -> str | None:
    """The cause and the cure, if FBGEMM has missed this CPU's vector instructions."""
    torch = sys.modules["torch"]
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX") or _fbgemm_sees_avx2():
        return None
    preload = shlex.quote(str(_folder(torch) / "lib" / "libc10.so"))
    return (
        "FBGEMM was imported before shardplan_torch and has missed this CPU's vector "
        "instructions, so its CPU kernels run about 30 times slower. Import shardplan_torch before "
        f"torchrec and fbgemm_gpu, or start Python with LD_PRELOAD={preload}"
    )


def _check_temporary_folder() -> None:
    try:
        tempfile.gettempdir()
    except OSError as error:
        raise SetupError(
            "shardplan's runtime cannot start: torch needs a temporary folder that it can write "
            f"to ({error.strerror}). Mount one at /tmp, such as an emptyDir, or name one in TMPDIR"
        ) from None


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the collector, which would search all that has been imported again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # A program's own frozen objects must stay so.
            gc.freeze()
            gc.unfreeze()  # Now it is all in the oldest generation, which is seldom searched.
        if was_enabled:
            gc.enable()


def _import_in_order() -> None:
    library = _folder(importlib.import_module("torch")) / "lib" / "libtorch.so"
    if "fbgemm_gpu" not in sys.modules and library.exists():
        # torch's CUDA build exports `cpuinfo_isa` twice. Left alone, FBGEMM binds the copy that
        # is never initialised, and takes its reference kernels.
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    importlib.import_module("fbgemm_gpu")
    importlib.import_module("torchrec")


def _fbgemm_sees_avx2() -> bool:
    """Asks FBGEMM itself, which is certain where a timing on a busy machine is not."""
    try:
        library = ctypes.CDLL(str(_folder(sys.modules["fbgemm_gpu"]) / "fbgemm.so"))
        has_avx2 = library["_ZN6fbgemm20fbgemmHasAvx2SupportEv"]
    except (OSError, AttributeError):
        return True  # another build: nothing is known against it
    has_avx2.restype = ctypes.c_bool
    return bool(has_avx2())


def _folder(package: ModuleType) -> Path:
    return Path(package.__path__[0])


def _advice(fault: str, stack: Installation) -> str:
    return f"shardplan's runtime cannot start: {fault}. To mend it, run:\n  {stack.cure()}"
