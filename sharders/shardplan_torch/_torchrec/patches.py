"""Hooks, and methods that were set on an instance: what makes a module differ from its class."""

from collections.abc import Iterator
from types import FunctionType, MethodType

from torch import nn

from shardplan_torch._torchrec.internals import has_forward_hooks


def replaced_methods(what: str, module: nn.Module) -> Iterator[str]:
    for name, value in vars(module).items():
        method = getattr(type(module), name, None)
        # Some libraries undo a patch by assigning the bound method.
        if isinstance(method, FunctionType) and value != MethodType(method, module):
            yield (
                f"{what} has its own {name}(), set on the instance, which would be lost. Move that "
                "into a forward hook of the collection, which is kept. To clamp ids, remove it and "
                'pass on_bad_id="clamp"'
            )


def patches(what: str, module: nn.Module) -> Iterator[str]:
    """Describes the patches of a module inside the one that is sharded, whose hooks would be lost
    too."""
    yield from replaced_methods(what, module)
    if has_forward_hooks(module):
        yield f"{what} has a forward hook, which would be lost. Remove it, or hook the collection"
