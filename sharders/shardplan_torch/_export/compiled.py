"""`save_compiled`: an export together with its dense layers as AOTInductor's machine code.

The file is an ordinary export, with AOTInductor's package inside. That package alone would not do:
it checks no sizes, and reads beyond a batch that is smaller than another input.

The weights are the compiled graph's inputs, and not its constants. So it reads the very tensors
that a new version is written into, and none is folded into the code.
"""

import io
import json
import os
import warnings
import zipfile
from collections.abc import Sequence
from copy import deepcopy
from operator import is_not
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from shardplan import BatchError, ModelError
from shardplan._cores import cores
from shardplan._documents.write import replacing
from shardplan_torch._modules.custom_op import RECORD, failed, lookups_in

_PACKAGE, _TARGET = "shardplan/package.pt2", "shardplan/target.json"
# With more threads, an index out of range would throw inside an OpenMP region and end the process.
# Matrix products keep their threads.
_OPTIONS: dict[str, Any] = {"aot_inductor.package": True, "cpp.threads": 1}


def save_compiled(program: ExportedProgram, path: str | os.PathLike[str]) -> None:
    """Saves what `torch.export` made of a sharded model, with its dense layers compiled.

    It needs a C++ compiler. `load_exported` opens the file, and needs none.
    """
    if not (isinstance(program, ExportedProgram) and lookups_in(program.graph_module)):
        raise ModelError("save_compiled takes what torch.export.export gives for a sharded model")
    graph, examples = _with_tensors_only(program)
    torch.export.save(program, content := io.BytesIO())
    with TemporaryDirectory() as folder, zipfile.ZipFile(content, "a") as archive:
        from torch._inductor import aot_compile
        from torch._inductor.package.package import package_aoti

        try:
            with torch.no_grad():
                files: Any = aot_compile(graph, examples, options=_OPTIONS)
        except Exception as error:  # torch has no one type for that
            raise ModelError(f"AOTInductor cannot compile the program: {error}") from error
        root = archive.namelist()[0].partition("/")[0]
        archive.write(str(package_aoti(f"{folder}/package.pt2", files)), f"{root}/{_PACKAGE}")
        archive.writestr(f"{root}/{_TARGET}", json.dumps(_target()))
    with replacing(Path(path)) as file:
        file.write(content.getbuffer())


class CompiledGraph:
    """Runs a program's compiled graph on the tensors of its `module`. Threads may share it."""

    def __init__(self, package: bytes, program: ExportedProgram, module: nn.Module) -> None:
        with TemporaryDirectory() as folder:
            (path := Path(folder, "package.pt2")).write_bytes(package)
            # Not `aoti_load_package`, which runs a compiler to learn what the processor has.
            self._loader = torch._C._aoti.AOTIModelPackageLoader(
                str(path), "model", False, cores(), -1
            )
        # A caller that waited for a runner inside torch would hold the GIL, which a lookup needs.
        self._runners: SimpleQueue[None] = SimpleQueue()
        for _ in range(cores()):
            self._runners.put(None)
        specs, nodes = (
            program.graph_signature.input_specs,
            program.graph.find_nodes(op="placeholder"),
        )
        own = [x.target or "" for x in specs if x.kind != InputKind.USER_INPUT]
        self._places = [_place_of(module, name) for name in own]
        self._weights = [held[name] for held, name in self._places]
        given = enumerate(node.meta.get("val") for node in nodes[len(own) :])
        self._inputs = [
            (at, x.dtype, x.device, x.dim()) for at, x in given if isinstance(x, Tensor)
        ]
        self._outputs = program.graph.output_node().args[0]
        self._check_sizes = module.get_submodule("_guards_fn").forward

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the graph on the leaves of the inputs, and gives those of the outputs."""
        tensors = [held[name] for held, name in self._places]
        if any(map(is_not, tensors, self._weights)):
            self._adopt(tensors)
        for at, dtype, device, dimensions in self._inputs:
            tensor = inputs[at]
            if (
                not isinstance(tensor, Tensor)
                or tensor.dim() != dimensions
                or tensor.device != device
            ):
                raise BatchError(
                    f"input {at} must be a tensor of {dimensions} dimensions on {device}"
                )
            tensors.append(
                (tensor if tensor.dtype is dtype else _as(tensor, dtype, at)).contiguous()
            )
        self._check_sizes(*inputs)
        try:
            self._runners.get()
            failed.error = None
            made = iter(self._loader.boxed_run(tensors))
        except RuntimeError as error:
            raise failed.error or error from None
        finally:
            vars(failed).clear()
            self._runners.put(None)
        return [next(made) if isinstance(x, fx.Node) else x for x in self._outputs]

    def _adopt(self, weights: list[Tensor]) -> None:
        """Takes tensors that were assigned in place of the old ones, if the code can read them."""
        for (_, name), *pair in zip(self._places, weights, self._weights, strict=True):
            new, old = ((x.dtype, x.device, tuple(x.shape), x.stride()) for x in pair)
            if new != old:
                raise ModelError(f"a {name!r} is now {new}, and was compiled as {old}")
        self._weights = [*weights]


def _place_of(module: nn.Module, path: str) -> tuple[dict[str, Any], str]:
    """The dict in which a module keeps a tensor, and its key there."""
    parent, _, name = path.rpartition(".")
    owner = module.get_submodule(parent)
    places: list[dict[str, Any]] = [owner._parameters, owner._buffers, vars(owner)]
    return next(held for held in places if name in held), name


def compiled_package(content: io.BytesIO, path: object) -> bytes | None:
    """What `save_compiled` added to an export, if this machine can run it."""
    try:
        with zipfile.ZipFile(content) as archive:
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if any(name.startswith("data/aotinductor/") for name in names):
                raise ModelError(
                    f"{path} has only AOTInductor's code, which checks no batch and cannot switch "
                    "its dense layers. save_compiled(program, path) writes a package that can"
                )
            if _PACKAGE not in names:
                return None
            theirs, package = (
                json.loads(archive.read(names[_TARGET])),
                archive.read(names[_PACKAGE]),
            )
    except zipfile.BadZipFile as error:
        raise ModelError(f"{path} is not a program that torch.export can load: {error}") from None
    if lacking := sorted(set(theirs) - set(_target())):
        message = f"{path} was compiled for {', '.join(lacking)}, so here it runs uncompiled"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return None if lacking else package


def _target() -> list[str]:
    """What the machine code counts on."""
    features = [name for name, is_there in binding.get_host_cpu_features().items() if is_there]
    used = [
        x for x in features if x.startswith(("avx", "amx", "fma", "f16c", "bmi", "sve", "neon"))
    ]
    return [f"torch {torch.__version__}", binding.get_process_triple(), *used]


def _as(tensor: Tensor, dtype: torch.dtype, at: int) -> Tensor:
    """An input in the type that the program was compiled for. Ids and lengths may have either size,
    as long as none is cut."""
    if {tensor.dtype, dtype} == {torch.int32, torch.int64} and tensor.equal(
        cast := tensor.to(dtype)
    ):
        return cast
    raise BatchError(f"input {at} is {tensor.dtype}, and the program was compiled for {dtype}")


def _with_tensors_only(program: ExportedProgram) -> tuple[fx.GraphModule, tuple[Tensor, ...]]:
    """A copy of its graph that takes and gives only tensors, and their traced forms."""
    module = deepcopy(program.graph_module)
    graph = module.graph
    for lookup in lookups_in(module):
        lookup.update_arg(RECORD, "")  # which would be copied in each call
    for node in graph.find_nodes(op="placeholder"):
        if not isinstance(value := node.meta.get("val"), Tensor) and not node.users:
            graph.erase_node(node)
        elif not isinstance(value, Tensor):
            raise ModelError(f"input {node.name!r} varies, and only tensors can in compiled code")
    user_inputs = set(program.graph_signature.user_inputs)
    nodes, output = graph.find_nodes(op="placeholder"), graph.output_node()
    for node in (x for x in nodes if x.name in user_inputs and not x.meta["val"].is_contiguous()):
        raise ModelError(f"the example of input {node.name!r} must be contiguous")
    output.args = (tuple(x for x in output.args[0] if isinstance(x, fx.Node)),)
    for node in (x for x in output.all_input_nodes if not isinstance(x.meta.get("val"), Tensor)):
        raise ModelError(f"output {node.name!r} varies, and only tensors can in compiled code")
    module.recompile()
    return module, tuple(node.meta["val"] for node in nodes)
