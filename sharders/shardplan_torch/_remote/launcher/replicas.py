"""The workers of one rank, over which a launcher spreads its calls."""

import math
from collections.abc import Collection
from itertools import count

from shardplan_torch._layout import RankLayout
from shardplan_torch._remote.launcher.link import WorkerLink
from shardplan_torch._store.catalog import Version

# An answer is late after this many times the usual, and never sooner than the second.
_LATE, _LEAST_PATIENCE_S = 4, 0.02
# A call's fixed costs take about as long as moving this many bytes.
_FIXED_BYTES = 512 << 10
# Each call earns this part of a second request, and so many can be saved up.
_EXTRA_LOAD, _MOST_SAVED = 0.05, 10.0


class Replicas:
    """The links to one rank's workers, and how long their answers usually take."""

    def __init__(self, layout: RankLayout, absence: str) -> None:
        self.place, self.fingerprint = layout.place, layout.fingerprint
        self.links: tuple[WorkerLink, ...] = ()
        self.absence = absence  # why it has no link
        self.lost_at = -math.inf  # when a link last ended
        self.is_needed = any(not x.copies for x in layout.kernels)  # no other rank has its rows
        self._turns = count()
        self._usual_s_per_byte, self._saved = _LEAST_PATIENCE_S / _LATE / _FIXED_BYTES, _MOST_SAVED

    def connected(self) -> list[WorkerLink]:
        return [link for link in self.links if link.failure is None]

    def serving(self, version: Version) -> list[WorkerLink]:
        return [link for link in self.connected() if version in link.standing.versions]

    def up(self, version: Version) -> list[WorkerLink]:
        """The links that can be expected to answer the next lookup."""
        return [link for link in self.serving(version) if not link.standing.is_draining]

    def choose(self, version: Version, tried: Collection[WorkerLink]) -> WorkerLink | None:
        """The least busy of those that are up and prompt, or else any. Equals take turns."""
        links = [link for link in self.links if link.failure is None and link not in tried]
        if len(links) < 2:
            return links[0] if links else None

        def reluctance(link: WorkerLink) -> tuple[int, ...]:
            standing = link.standing
            is_behind = version not in standing.versions
            return (
                link.is_silent(),
                is_behind,
                link.is_slow(),
                standing.is_draining,
                len(link.under_way),
            )

        turn = next(self._turns) % len(links)
        return min(links[turn:] + links[:turn], key=reluctance)

    def patience_s(self, size_bytes: int) -> float:
        """After how long the answer to a call that moves so many bytes is late."""
        return max(_LATE * self._usual_s_per_byte * (size_bytes + _FIXED_BYTES), _LEAST_PATIENCE_S)

    def count_answer(self, size_bytes: int, seconds: float) -> None:
        """Adds an answer's time to the usual one. One stall must not make lateness the rule, so an
        answer counts as just late at most."""
        each = min(seconds, self.patience_s(size_bytes)) / (size_bytes + _FIXED_BYTES)
        self._usual_s_per_byte += (each - self._usual_s_per_byte) / 16
        self._saved = min(self._saved + _EXTRA_LOAD, _MOST_SAVED)

    def spend_extra_request(self) -> bool:
        """Takes a second request from the budget, and says whether there was one. Where all
        replicas are slow because they are busy, asking twice would make it worse."""
        may = self._saved >= 1
        self._saved -= may
        return may


def behind(version: Version, fault: str) -> str:
    return (
        f"the launcher serves version {version.number}, and its worker is behind: "
        f"{fault or 'its folder does not have that yet'}"
    )
