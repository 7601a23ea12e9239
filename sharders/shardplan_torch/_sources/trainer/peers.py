"""A trainer's ranks, as they save or publish together. They talk over a gloo group of our own, so
nothing gets between the collectives that a training pipeline has under way."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from threading import Thread
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from shardplan import BatchError, ModelError, WeightsError
from shardplan_torch._transfer import HOST

Result = TypeVar("Result")
#: A run of the rows of one of a rank's chunks, from the chunk's number, the start and the stop.
ReadRows = Callable[[int, int, int], Tensor]

# The others wait while one rank saves. One that dies closes its connections, which ends the wait.
_PATIENCE = timedelta(days=1)
_QUESTION, _ANSWER, _STOP = 1, 2, -1

_LOG = logging.getLogger("shardplan.publish")


class Peers:
    """Some ranks of torch's default group, or with none this process alone. All of them make one in
    the same turn, and call each method."""

    def __init__(self, ranks: Sequence[int] = ()) -> None:
        self.rank, self.count = ranks.index(dist.get_rank()) if ranks else 0, len(ranks) or 1
        self._group: Any = None
        if self.count > 1:
            # `new_group` would need all other ranks too, or else equally many groups on these.
            world: Any = dist.group.WORLD
            store = PrefixStore(f"shardplan {list(ranks)}", world.get_group_store())
            own = PrefixStore(str(store.add(f"turn of {self.rank}", 1)), store)
            self._group = dist.ProcessGroupGloo(own, self.rank, self.count, _PATIENCE)

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """What `work` gives on each rank. If it raises on any, it raises on all."""
        if self._group is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            kinds = (kind for kind in (BatchError, ModelError) if isinstance(error, kind))
            self._gathered((None, (next(kinds, WeightsError), f"on rank {self.rank}: {error}")))
            raise
        outcomes = self._gathered((result, None))
        for kind, message in (failure for _, failure in outcomes if failure):
            raise kind(message)
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the first rank only, and gives its result to all."""
        return cast(Result, self.each(work if self.rank == 0 else lambda: None)[0])

    @contextmanager
    def answering(self, read: ReadRows) -> Iterator[None]:
        """Lets the other ranks `ask` this one during the block. The block must end with `each` or
        `first`."""
        if self._group is None:
            yield
            return
        thread = Thread(target=self._answer, args=[read], name="shardplan: peers", daemon=True)
        thread.start()
        try:
            yield
        except Exception:
            self._stop(thread)
            raise
        self._stop(thread)

    def ask(self, rank: int, chunk: int, start: int, stop: int, size_bytes: int) -> Tensor:
        """The bytes of what `read` gives on another rank."""
        answer = torch.empty(size_bytes + 1, dtype=torch.uint8, device=HOST)
        self._send(torch.tensor([chunk, start, stop, size_bytes], device=HOST), rank, _QUESTION)
        self._group.recv([answer], rank, _ANSWER).wait()
        if not answer[-1]:
            raise WeightsError(f"rank {rank} of the trainer could not read its own rows")
        return answer[:-1]

    def _answer(self, read: ReadRows) -> None:
        question = torch.empty(4, dtype=torch.int64, device=HOST)
        while True:
            (received := self._group.recv_anysource([question], _QUESTION)).wait()
            chunk, start, stop, size_bytes = question.tolist()
            if chunk == _STOP:
                return
            answer = torch.zeros(size_bytes + 1, dtype=torch.uint8, device=HOST)
            try:
                rows = read(chunk, start, stop)
                answer[:-1].view(rows.dtype).view(rows.shape).copy_(rows)
                answer[-1] = 1
            except Exception:  # which the asker reports, and would otherwise wait for
                _LOG.exception("cannot read this rank's rows")
            self._send(answer, received._source_rank(), _ANSWER)

    def _stop(self, thread: Thread) -> None:
        """Stops the answering threads. No rank can send to itself, so each stops the next."""
        stop = torch.full([4], _STOP, device=HOST)
        self._send(stop, (self.rank + 1) % self.count, _QUESTION)
        thread.join(60)

    def _send(self, tensor: Tensor, rank: int, tag: int) -> None:
        self._group.send([tensor], rank, tag).wait()

    def _gathered(self, value: object) -> list[Any]:
        def from_all(own: Tensor) -> list[Tensor]:
            every = [torch.empty_like(own) for _ in range(self.count)]
            self._group.allgather([every], [own]).wait()
            return every

        data = pickle.dumps(value)
        longest = max(map(int, from_all(torch.tensor([len(data)], device=HOST))))
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(each.numpy().data) for each in from_all(padded)]
