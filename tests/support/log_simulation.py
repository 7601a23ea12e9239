"""A seeded simulation of a folder's log: processes that publish, save, compact and read at once.

They run the real store over storage in memory, with stand-ins for weights files. At every storage
call a process may be overtaken, stall, crash, lose its request or reply, or get a stale listing.
A history follows from its seed alone, and `simulate([seed], trace=print)` shows each call.
"""

import gc
import heapq
import json
import pickle
import random
import re
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from unittest.mock import patch

import numpy as np
from greenlet import getcurrent, greenlet

from shardplan import WeightsError
from shardplan._schema import DataType
from shardplan_torch._publishing.publisher import Publisher
from shardplan_torch._store import folder, leases, log, save, upkeep
from shardplan_torch._store.catalog import CatalogFile, Span, Version
from shardplan_torch._store.entry import Part, Rows
from shardplan_torch._store.file_format import HISTORY, LEDGER
from shardplan_torch._store.folder_weights import open_version
from shardplan_torch._store.log import Log
from shardplan_torch._store.older_formats import MARKER_BYTES
from shardplan_torch._store.storage import DRAFT, MARKER

ROOT, TABLE = Path("/dev/null/folder"), ("module", "table")
MODEL = SimpleNamespace(
    modules=(), tables=lambda: [(SimpleNamespace(path=TABLE[0]), SimpleNamespace(name=TABLE[1]))]
)
CALL_S, MOST_CALLS, INLINE_BYTES = 0.001, 50_000, 300
#: Each is a method of `Process`, and is drawn as often as it is named.
ACTIONS = 4 * ["publish", "compact"] + 2 * ["save", "read", "follow"]
ACTIONS += ["stage", "promote", "rollback", "read_named", "save_from_itself"]


class Crash(BaseException):
    """Unwinds a dead process, whose storage calls do nothing from then on."""


class Oracle:
    """The true chain is the first file ever made at each position. A version's content follows from
    what its writer meant to do: a checkpoint's tag, and the ids of the rows published on it."""

    def __init__(self, counts):
        self.counts, self.violations = counts, []
        self.tokens, self.positions, self.contents, self.checkpoint_of = [], {}, {}, {}
        self.currents, self.staged, self.discarded = [], set(), set()

    def check(self, holds, violation):
        if not holds:
            self.violations.append(violation)

    def created(self, position, data, intent):
        header = json.loads(data.split(b"\n")[0][9:])
        if position < len(self.tokens):
            self.counts["strays"] += 1
            return
        follows = position == len(self.tokens) and [header["parent"]] == (self.tokens[-1:] or [""])
        self.check(follows, f"broken chain: entry {position}")
        self.tokens.append(header["token"])
        if (number := header["version"]) is None:
            return
        self.check(number not in self.contents, f"number taken twice: {number}")
        current = self.currents[-1] if self.currents else None
        base = current if intent.base is None else intent.base
        tag, ids = self.contents.get(base, (None, frozenset()))
        if intent.keeps is not None:
            ids = self.contents[current][1] if intent.keeps and self.currents else frozenset()
        self.contents[number] = intent.tag or tag, ids | intent.ids
        is_new = intent.kind in ("save", "stage")
        self.checkpoint_of[number] = number if is_new else self.checkpoint_of[base]
        self.positions[number] = position
        self.staged.discard(intent.base)
        self.staged.add(number) if intent.kind == "stage" else self.currents.append(number)
        self.counts["twice"] += bool(intent.versions)
        self.check(not (intent.ids and intent.versions), f"published twice: as version {number}")
        intent.versions.append(number)

    def acknowledged(self, intent, number):
        self.counts["acknowledged"] += 1
        self.check(number in intent.versions, f"lost commit: {intent.kind} as version {number}")

    def read(self, number, content):
        self.counts["reads"] += 1
        self.check(self.contents.get(number) == content, f"wrong content: {number} as {content}")

    def saw_current(self, number, known):
        """`known` is how many versions had been current when the read began."""
        self.check(number in [-1, *self.currents][known:], f"stale read: version {number}")

    def promised(self):
        """The current version, the last of the checkpoint before it, and the staged ones."""
        own = self.checkpoint_of
        before = [x for x in self.currents if own[x] != own[self.currents[-1]]]
        return [*self.currents[-1:], *before[-1:], *sorted(self.staged - self.discarded)]

    def garbage(self, names):
        """What should not be there after two saves."""
        kept, end = {*self.currents[-2:], *self.staged}, len(self.tokens)
        needed = {self.positions[x] for x in kept} | {end - 2, end - 1}
        allowed = {f"{x:012}" for x in needed} | {f"{x + 1:012}.gone" for x in (-1, *needed)}
        weights = [x for x in names if x.startswith("weights/") and x.endswith(".safetensors")]
        allowed |= {Path(x).name for x in (MARKER, *weights[: len(kept)])}
        return [x for x in names if Path(x).name not in allowed]


class History:
    """One folder, its clock, and the processes that wait for their turn."""

    def __init__(self, seed, counts, trace):
        self.random, self.counts, self.trace = random.Random(seed), counts, trace
        self.oracle, self.now, self.calls, self.waiting = Oracle(counts), 0.0, 0, []
        self.files, self.listings = {MARKER: MARKER_BYTES}, defaultdict(lambda: [(-1e9, ())])
        self.has_drafts = self.random.random() < 0.5  # as a file system has, and a bucket has not

    def run(self):
        draw = self.random
        leases.LEASE_S = draw.choice([0.02, 0.2, 600])
        log._FIRST_READ_BYTES = draw.choice([4096, 256])  # 256 parts a body from its header
        if draw.random() < 0.9:
            self.run_together(Process(self, ["save"], 0))
        rate = draw.choice([0.001, 0.004, 0.015])
        scripts = [draw.choices(ACTIONS, k=draw.randint(1, 5)) for _ in range(draw.randint(3, 5))]
        self.run_together(*(Process(self, script, rate) for script in scripts))
        self.now += 1000
        self.run_together(Process(self, ["recover"], 0))

    def run_together(self, *processes):
        self.waiting = [(self.now, index, each) for index, each in enumerate(processes)]
        while self.waiting:
            self.now, _, process = heapq.heappop(self.waiting)
            process.switch()

    def sleep(self, seconds):
        until = self.now + seconds
        if self.waiting and self.waiting[0][0] < until:
            heapq.heappush(self.waiting, (until, self.random.random(), getcurrent()))
            getcurrent().parent.switch()
        self.now = until

    def token(self, size=8):
        return self.random.randbytes(size).hex()

    def put(self, name, data):
        """With None it deletes."""
        self.files.pop(name, None) if data is None else self.files.update({name: data})
        is_there = data is not None
        while "/" in name:
            name, own = name.rsplit("/", 1)
            names = [x for x in self.listings[name][-1][1] if x != own] + [own] * is_there
            self.listings[name].append((self.now, names))
            is_there = bool(names)


class FaultyStorage:
    """One process's `Storage`. Each kind of fault strikes about `rate` of its calls."""

    root = ROOT

    def __init__(self, history, rate):
        self.history, self.rate, self.intent, self.is_dead = history, rate, None, False
        self.has_leases = not rate or history.random.random() < 0.7
        self.staleness = rate and history.random.choice([0.01, 0.05, 0.5])
        self.listed_at = self.stale_until = 0.0

    def create(self, name, content):
        history, data = self.history, b"".join(content)
        is_entry, draft = name[-12:].isdecimal(), f"{name}.{history.token()}{DRAFT}"
        risk = 12 if is_entry else 1  # most can go wrong around a commit
        self.hazard("create", name, risk)
        if is_made := self.draft(draft, data) and name not in history.files:
            history.put(name, data)
            if is_entry:
                history.oracle.created(int(name[-12:]), data, self.intent)
        self.hazard("made" if is_made else "not made", name, risk, is_reply=True)
        return is_made and not self.strikes("lost replies", 3 * risk)

    def write(self, name, content, durable=True):
        if name.startswith("leases/") and not self.has_leases:
            raise WeightsError(f"cannot write {name}")
        self.hazard("write", name)
        if not self.draft(name + DRAFT, data := b"".join(content)):
            raise WeightsError(f"cannot write {name}")
        self.history.put(name, data)
        self.hazard("written", name, is_reply=True)

    def read(self, name, start, size):
        self.hazard("read", name)
        data = self.history.files.get(name)
        return data and data[start : start + size]

    def names(self, folder):
        """A stale listing may be given again and again, as from a cache, or miss some names."""
        history, draw = self.history, self.history.random
        self.hazard("list", folder)
        if history.now >= self.stale_until and draw.random() < self.staleness:
            self.listed_at = history.now - draw.expovariate(3)
            self.stale_until = history.now + draw.choice([0.0001, 0.01, 0.3])
        at = self.listed_at if history.now < self.stale_until else history.now
        listings = history.listings[folder]
        names = next(names for since, names in reversed(listings) if since <= at)
        if draw.random() < 3 * self.rate:
            names = draw.sample(names, draw.randint(0, len(names)))
        history.counts["stale listings"] += set(names) != set(listings[-1][1])
        return list(names)

    def delete(self, name):
        if not self.is_dead and getattr(getcurrent(), "storage", None) is self:
            with suppress(Crash):  # which cannot leave a lease's finalizer. The next call raises it
                self.hazard("delete", name)
                self.history.put(name, None)
                self.hazard("deleted", name, is_reply=True)

    def draft(self, name, data):
        """Whether it is still there when it is to take its name."""
        if not self.history.has_drafts:
            return True
        self.history.put(name, data)
        self.hazard("drafted", name, can_fail=False)
        is_there = name in self.history.files
        self.history.put(name, None)
        return is_there

    def strikes(self, fault, risk):
        if struck := self.history.random.random() < self.rate * risk:
            self.history.counts[fault] += 1
        return struck

    def hazard(self, verb, name, risk=1, is_reply=False, can_fail=True):
        history, draw = self.history, self.history.random
        history.calls += can_fail and not is_reply
        if self.is_dead or history.calls > MOST_CALLS:
            raise Crash
        is_stalled = self.rate and draw.random() < (0.15 if risk > 1 else 3 * self.rate)
        history.sleep(draw.expovariate(2) if is_stalled else draw.random() * CALL_S)
        if history.trace:
            history.trace(f"{history.now:.4f} {getcurrent().name} {verb} {name}")
        if self.strikes("crashes", risk / 8):
            self.is_dead = True
            raise Crash
        if can_fail and self.strikes("lost replies" if is_reply else "lost requests", risk / 3):
            raise WeightsError(f"no answer for {name}")


class TinyFile:
    """Stands in for a `WeightsFile`. In place of tables it has a tag, and the ids folded in."""

    model, ties, checksums, quantizer = MODEL, (), b"", "minmax"
    tables = MappingProxyType({TABLE: SimpleNamespace(data_type=DataType.INT8, embedding_dim=95)})

    def __init__(self, storage, name, digest):
        if (data := storage.read(name, 0, 1 << 20)) is None:
            raise WeightsError(f"cannot open {name}")
        self.name, (self.tag, self.ids, self.records) = name, pickle.loads(data)
        self.history = self.records.get(HISTORY, {}).get((None, ""), np.empty((0, 2), np.int64))

    def tensors(self, kind):
        def tensor(array):
            return SimpleNamespace(whole=lambda: SimpleNamespace(numpy=lambda: array))

        return {key: tensor(x) for key, x in self.records.get(kind, {}).items() if kind == LEDGER}

    def tables_tied_to(self, key):
        return [key]

    def map_of(self, key):
        return None


def content_of(weights):
    ids = (x for lines in weights.ledgers().values() for x in lines[:, 0].tolist())
    return weights.file.tag, weights.file.ids.union(ids)


@contextmanager
def tiny_draft(log, model, source, dense, ties, records, orders=None):
    name = f"weights/{log.storage.history.token()}.safetensors"
    (lease := leases.Lease(log.storage)).hold(leases.Claim(files=(name,)))
    try:
        log.storage.write(name, [pickle.dumps((*content_of(source), records))])
        yield CatalogFile(name, name), TinyFile(log.storage, name, name)
    finally:
        lease.release()


class Process(greenlet):
    """Does its actions in turn. While there are faults, any of them may raise a `WeightsError`."""

    def __init__(self, history, actions, rate):
        self.history, self.oracle, self.random = history, history.oracle, history.random
        self.storage, self.actions = FaultyStorage(history, rate), actions
        self.log, self.publisher, self.id = Log(self.storage), None, history.token(2)

    def run(self):
        for action in self.actions:
            self.name = f"{self.id} {action}"
            try:
                getattr(self, action)()
            except WeightsError as error:
                self.oracle.check(self.storage.rate, f"no recovery: {error}")
            except Crash:
                self.oracle.check(self.storage.is_dead, f"no end: {action}")
            except Exception as error:
                self.oracle.check(False, f"exception: {error!r} in {action}")
        self.storage.is_dead = True

    def commit(self, kind, call, base=None, tag=None, keeps=None, ids=()):
        """`base` is the version that it builds on, by default the current one. `keeps` says whether
        it takes the current version's published rows in place of that one's, or none."""
        self.storage.intent = intent = SimpleNamespace(
            kind=kind, base=base, tag=tag, keeps=keeps, ids=frozenset(ids), versions=[]
        )
        try:
            self.oracle.acknowledged(intent, call())
        except WeightsError as error:
            is_denied = re.search(
                "nothing was published|Nothing has changed|left as it was|(no|is) staged",
                str(error),
            )
            self.history.counts["denied"] += bool(is_denied and intent.versions)
            raise

    def publish(self):
        publisher, self.publisher = self.publisher or Publisher(ROOT), None
        for _ in range(self.random.randint(1, 3)):
            count = self.random.choice([1, 1, 3])  # three go to a row file
            ids = sorted(self.random.getrandbits(40) for _ in range(count))
            rows = {TABLE: Rows(np.array(ids), np.zeros((count, 99), np.uint8))}
            self.commit("publish", partial(publisher.publish, rows, step=1), ids=ids)
        self.publisher = publisher

    def save(self, kind="save", may_keep=True):
        tag, keeps = self.history.token(2), may_keep and self.random.random() < 0.3
        file = SimpleNamespace(tag=tag, ids=frozenset())
        source = SimpleNamespace(file=file, ledgers=dict, dense=dict, ties=list)
        options = save.SaveOptions(0, "keep" if keeps else "drop", kind == "stage")
        self.commit(
            kind, lambda: save.save_checkpoint(ROOT, MODEL, source, options), None, tag, keeps
        )

    def stage(self):
        self.save("stage", may_keep=False)

    def save_from_itself(self):
        source = open_version(self.log, ROOT)
        self.commit("save", lambda: save.save_checkpoint(ROOT, MODEL, source))

    def promote(self):
        if not self.oracle.staged:
            self.stage()
        number, keeps = self.one_of(sorted(self.oracle.staged)), self.random.random() < 0.5
        told = "keep" if keeps else "drop"
        self.commit(
            "promote", lambda: save.promote(ROOT, number, told).current.number, number, None, keeps
        )

    def rollback(self):
        number = self.one_of(self.oracle.currents[-5:])
        self.commit("rollback", lambda: upkeep.rollback(ROOT, number)[1].current.number, number)

    def compact(self):
        discard = min(self.oracle.staged, default=None) if self.random.random() < 0.2 else None
        self.oracle.discarded.add(discard)
        upkeep.compact(ROOT, self.random.choice([1, 1, 1, 2]), discard)

    def read(self, number=None):
        known, weights = len(self.oracle.currents), open_version(self.log, ROOT, number)
        if number is None:
            self.oracle.saw_current(weights.version.number, known)
        content = content_of(weights)
        self.oracle.read(weights.version.number if number is None else number, content)
        return weights.after(), content[1]

    def read_named(self):
        self.read(self.one_of(list(self.oracle.contents)[-6:]))

    def follow(self):
        """As a `Follower`: one entry at a time, from heads that it finds without a listing."""
        (tip, ids), head, lease = self.read(), None, leases.Lease(self.storage)
        own = tip.checkpoint.version.number
        for _ in range(4):
            lease.hold(leases.Claim(versions=Span(own, tip.start, None), files=(tip.file.name,)))
            self.history.sleep(self.random.expovariate(8))
            known, head = len(self.oracle.currents), self.log.head(head)
            if not head.damage:
                self.oracle.saw_current(head.catalog.current.number, known)
            later = head.catalog.versions_in(Span(own, tip.version.number + 1, None))
            for number in (number for numbers in later for number in numbers):
                (entry,) = self.log.entries(head, [range(number, number + 1)])
                if entry.base != tip.version.digest:
                    tip, ids = self.read(number)
                    continue
                for part in map(Part._make, entry.parts):
                    ids |= set(
                        np.frombuffer(self.log.content(entry, part), "<i8", part.height).tolist()
                    )
                tip = tip.after(Version(number, entry.digest))
                self.oracle.read(number, (tip.file.tag, ids))

    def recover(self):
        for number in self.oracle.promised():
            self.read(number)
        if self.oracle.currents:
            self.publish()
            self.read()
        self.save(may_keep=False)
        self.save(may_keep=False)
        upkeep.compact(ROOT)
        garbage = self.oracle.garbage(list(self.history.files))
        self.oracle.check(not garbage, f"garbage: {garbage}")

    def one_of(self, numbers):
        return self.random.choice(numbers or [0])


@contextmanager
def _simulated(now):
    """Replaces these names in each module of the store that has them. `now.history` is running."""

    def sleep(seconds):  # an earlier test may have started the thread that renews real leases
        (now.history if isinstance(getcurrent(), Process) else time).sleep(seconds)

    clock = SimpleNamespace(sleep=sleep)
    clock.time = clock.monotonic = lambda: now.history.now
    stand_ins = {
        "time": clock,
        "sleep": clock.sleep,
        "monotonic": clock.time,
        "secrets": SimpleNamespace(token_hex=lambda size: now.history.token(size)),
        "random": SimpleNamespace(uniform=lambda *ends: now.history.random.uniform(*ends)),
        "storage_at": lambda _: getcurrent().storage,
        "WeightsFile": TinyFile,
        "drafted": tiny_draft,
        "given_rows": lambda file, rows, rows_of: rows.items(),
        "given_dense": lambda *_: (),
        "INLINE_BYTES": INLINE_BYTES,
        "_rows": lambda _, key, ids, *rest: np.zeros((len(ids), 99), np.uint8),
        "_quantizer": lambda *_: "minmax",
        "_log_for_drafts": folder.log_to_write,
        "_host": lambda: now.history.token(),
        "_live": SimpleNamespace(add=lambda _: None, data=()),
        "_PER_FOLDER": 4,
        "_FIRST_READ_BYTES": log._FIRST_READ_BYTES,
        "_FOLLOWERS_S": 0.03,
        "LEASE_S": leases.LEASE_S,
        **dict.fromkeys(["root_of", "path_of"], lambda _: ROOT),
        **dict.fromkeys(["is_ours", "check_ours"], lambda *_: True),
        **dict.fromkeys(
            ["remove_older_files", "_start_renewing", "make_credentials"], lambda *_: None
        ),
    }
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(("shardplan_torch._store.", "shardplan_torch._publishing.")):
                for each in stand_ins.keys() & vars(module).keys():
                    stack.enter_context(patch.object(module, each, stand_ins[each]))
        stack.callback(gc.enable)
        gc.disable()  # it would end leases at moments that no seed decides
        yield


def simulate(seeds, trace=None):
    """Counts of what happened, and the first violation of each history that has one, by seed."""
    counts, violations, now = Counter(), {}, SimpleNamespace()
    with _simulated(now):
        for seed in seeds:
            now.history = history = History(seed, counts, trace)
            history.run()
            counts.update({"histories": 1, "storage calls": history.calls})
            if history.oracle.violations:
                violations[seed] = history.oracle.violations[0]
            gc.collect(0)
    return +counts, violations
