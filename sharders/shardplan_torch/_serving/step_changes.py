"""What published changes do to the steps in front of lookups: id maps and feature processors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from shardplan_torch._lookup.engine import Engine
from shardplan_torch._replica.replica import VersionMove
from shardplan_torch._rows.new_rows import last_of_each
from shardplan_torch._steps.collision import MAPS
from shardplan_torch._steps.step import State
from shardplan_torch._store.entry import Rows, state_name


def prepare_steps(
    engines: Mapping[str, Engine], way: Iterable[VersionMove]
) -> list[Callable[[], None]]:
    """`Steps.prepare`, for each module whose state these moves change."""
    tensors = defaultdict[str, State](dict)
    maps = defaultdict[str, dict[str, list[Rows]]](dict)
    for move in way:
        assert move.bookmark is not None
        for key, rows in move.others:
            if key[0] is None or not (name := state_name(key)):
                continue
            if name.endswith(MAPS):
                maps[key[0]].setdefault(name, []).append(rows)
            else:
                tensors[key[0]][name] = move.bookmark.file.as_tensor(key, rows.data).whole()
    changes = []
    for path in {*tensors, *maps}:
        owners = {
            name: last_of_each(
                np.concatenate([x.ids for x in own]),
                np.concatenate([x.data for x in own]).view(np.int64).ravel(),
            )
            for name, own in maps[path].items()
        }
        changes.append(engines[path].steps.prepare(tensors[path], owners))
    return changes
