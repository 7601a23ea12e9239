"""What the modules of one `shard` call share."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, TypeVar

from shardplan import WeightsError
from shardplan_torch._counters import UNSORTED_TIMES, Tally
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._modules.float_rows import FloatRows

Answer = TypeVar("Answer")


class Host:
    """The gate, the counts, and each module's engine by its path. `ServedModel` is the rest."""

    engines: Mapping[str, Engine]  # replaced as a whole, while the gate is held alone

    def __init__(self) -> None:
        self.gate, self.tally = Gate(), Tally()
        self.float_rows: dict[str, FloatRows] = {}  # by module path, once `weight` has been read
        self.damage: str | None = None  # why its rows cannot be trusted any more

    def room_bytes(self, path: str) -> int:
        """What the plan leaves free beside a module's outputs."""
        raise NotImplementedError

    def look_up(self, work: Callable[[Engine, Any], Answer], path: str, batch: Any) -> Answer:
        """Runs and counts `work` on a module's engine, inside the gate. None is no answer."""
        start = perf_counter()
        try:
            with self.gate.lookups.enter():
                if self.damage:
                    raise WeightsError(self.damage)
                answer = work(self.engines[path], batch)
        except Exception:
            self.tally.errors += 1
            raise
        # `Histogram.add`, less the call, which would be 1% of a small lookup.
        if answer is not None:
            (times := self.tally.lookups.unsorted).append(perf_counter() - start)
            if len(times) > UNSORTED_TIMES:
                self.tally.lookups.totals()
        return answer
