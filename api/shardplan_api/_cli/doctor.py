"""`shardplan doctor`. The runtime is imported only when it runs."""

import platform
import sys
import warnings
from importlib.metadata import version

import typer

from shardplan import SetupError
from shardplan._installed import Installation
from shardplan_api._cli.output import report


def doctor() -> None:
    """Check the runtime: its versions, clashing FBGEMM builds, and the kernels on each device.

    Exits with 1, and the command that mends it, if something is wrong.
    """
    stack = Installation.installed()
    _row("Python", f"{platform.python_version()} ({sys.executable})")
    _row("shardplan", version("shardplan"))
    _row("torch", stack.torch)
    _row("FBGEMM", ", ".join(f"{build} {number}" for build, number in stack.fbgemm.items()))
    _row("TorchRec", stack.torchrec)
    _row("Numba", stack.numba)
    _row("NVIDIA driver", "found" if stack.has_driver else "none")
    problems = _runtime_problems(stack)
    for problem in problems:
        report(f"\n{problem}")
    if problems:
        raise typer.Exit(1)
    print("\nThe runtime works.")


def _row(label: str, value: str | None) -> None:
    print(f"{label:<15}{value or 'not installed'}", flush=True)


def _runtime_problems(stack: Installation) -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the same faults are reported below
            from shardplan_torch._calibrate import cached_row_ns
            from shardplan_torch._ranks.fbgemm import gpu_faults
            from shardplan_torch._startup import cuda_devices, import_order_matters, slow_kernels
    except SetupError as error:
        return [str(error)]
    _row("GPUs", ", ".join(cuda_devices()) or "none: cuda groups need emulate=True")
    slow = slow_kernels()
    with warnings.catch_warnings(action="ignore"):
        _row("CPU lookups", f"{cached_row_ns():.0f} ns for an INT8 row of 128 columns, on one core")
    if import_order_matters():
        _row("Note", "import shardplan_torch before torchrec, or FBGEMM's CPU kernels are slow")
    if not stack.is_tested():
        _row("Note", "shardplan has not been tested with these versions")
    return list(filter(None, (stack.clash_advice(), slow, *gpu_faults())))
