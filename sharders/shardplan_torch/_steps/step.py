"""What a step is, and the form in which it sees a batch."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from shardplan import BatchError
from shardplan_torch._transfer import HOST

Array = NDArray[Any]
#: A module's learned tensors beside its tables, by the names that TorchRec gives them.
State = dict[str, torch.Tensor]


class Feature(NamedTuple):
    """One key of a batch, on the host. The arrays may be the caller's: do not write to them."""

    ids: Array
    lengths: Array  # of its bags, which add up to the number of ids
    weights: Array | None  # float32, one for each id

    @classmethod
    def of(cls, jagged: Any) -> "Feature":
        """The feature in a `JaggedTensor`."""
        weights = jagged.weights_or_none()
        return cls(
            jagged.values().to(HOST).numpy(),
            jagged.lengths().to(HOST).numpy(),
            None if weights is None else weights.detach().to(HOST, torch.float32).numpy(),
        )

    def only(self, kept: Array) -> "Feature":
        """The same bags, with only the ids where `kept` is true."""
        places = np.flatnonzero(kept)
        ends = self.lengths.cumsum()
        lengths = places.searchsorted(ends) - places.searchsorted(ends - self.lengths)
        return self._at(places, lengths.astype(self.lengths.dtype))

    def bags(self, chosen: Array) -> "Feature":
        """The bags with these numbers, which may repeat."""
        lengths = self.lengths[chosen]
        shifts = self.lengths.cumsum()[chosen] - lengths.cumsum()
        return self._at(np.arange(lengths.sum()) + shifts.repeat(lengths), lengths)

    def _at(self, places: Array, lengths: Array) -> "Feature":
        weights = None if self.weights is None else self.weights[places]
        return Feature(self.ids[places], lengths, weights)


class Features(dict[str, Feature]):
    """A batch, by key."""

    def __missing__(self, key: str) -> NoReturn:
        raise BatchError(f"the batch has no feature {key!r}, which the module looks up")


#: Replaces some of a batch's features. Threads may share it. If its second argument is false, an
#: id that it cannot take becomes -1 instead of an error, and so a bad id of the lookup.
Run = Callable[[Features, bool], None]


class Step(BaseModel):
    """One change to a batch, described by settings alone. `bind` joins it with its state."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    #: The features that it changes.
    features: tuple[str, ...]

    def needs(self) -> State:
        """The shapes and types of its state, as tensors on the meta device."""
        return {}

    def extras(self) -> list[str]:
        """The names of small integer tensors that it takes if the weights have them."""
        return []

    def fault(self, extras: State) -> str | None:
        """Why it cannot serve weights with these extras, as what follows "the weights"."""
        return None

    def code(self) -> object:
        """The model's own function or module that it calls, if any. No file can hold that."""
        return None

    @abstractmethod
    def bind(self, state: State) -> Run:
        """Joins the step with its state, and does all the slow work. It may put the tensors of
        `state` into their standard form."""


def form(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A tensor that has only a shape and a type."""
    return torch.empty(shape, dtype=dtype, device="meta")
