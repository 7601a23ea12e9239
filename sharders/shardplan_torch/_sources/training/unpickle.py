"""Opens a pickle as plain data. Nothing that it names is imported or called.

torch's `weights_only` refuses a whole file for one object that it does not know, such as the
trainer's arguments or a `ShardedTensor`. Here every such object becomes an inert record.
"""

import pickle
from collections.abc import Iterable
from typing import IO, Any, ClassVar, Self

import torch

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class PickledCall:
    """What a pickle asked for: a call of `name` with `args`, then given `state` and `items`."""

    name: ClassVar[str] = ""  # of the class or function, without its module
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.items = args, {}
        return record

    def __call__(self, *args: Any) -> "PickledCall":
        return PickledCall(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = attributes(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))


class _Unpickler(pickle.Unpickler):
    references: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # how older protocols name a class inside a class
            return lambda _, inner: self.find_class("", inner)
        return type("PickledCall", (PickledCall,), {"name": name})

    def persistent_load(self, reference: Any) -> Any:
        self.references.append(reference)
        return reference


def unpickle(file: IO[bytes], references: list[Any] | None = None) -> Any:
    """The next pickle in the file. A reference to a tensor's storage stays the tuple that it is,
    and is also added to `references`."""
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.references = [] if references is None else references
    return unpickler.load()


def attributes(state: Any) -> Any:
    """An object's pickled state, as one dict if it came as a pair: its `__dict__` and its slots."""
    match state:
        case (dict() | None as plain, dict() as slots):
            return (plain or {}) | slots
    return state


def dtype_of(pickled: type[PickledCall]) -> torch.dtype:
    return DTYPES[pickled.name]


def size_of(pickled: PickledCall | Iterable[int]) -> tuple[int, ...]:
    """A `torch.Size`, or a plain list of numbers."""
    return tuple(map(int, pickled.args[0] if isinstance(pickled, PickledCall) else pickled))
