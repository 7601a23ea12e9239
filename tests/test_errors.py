"""Which exported error each fault raises, and what a caller can rely on in each."""

import copy
import pickle
import socket
import sys
from functools import cached_property

import pytest
import torch

import shardplan
from shardplan import (
    BatchError,
    Client,
    DeviceError,
    InvalidRequestError,
    ModelError,
    NoPlanError,
    Plan,
    RankDownError,
    Request,
    ServiceError,
    SetupError,
    ShardingError,
    ShardplanError,
    Topology,
    WeightsError,
    make_plan,
    show,
    tile_slices,
)
from shardplan_torch import (
    Mesh,
    describe,
    load_exported,
    mark_sharding,
    save_weights,
    shard,
    update_rows,
    workers,
)
from tests.support.builders import Table, collection, make_batch, plan_for, table_wise
from tests.support.cluster import Cluster, topology
from tests.support.server_requests import request

# The builtin exceptions that also catch each error.
BUILTINS = {
    ShardplanError: set(),
    InvalidRequestError: {ValueError},
    NoPlanError: set(),
    ServiceError: set(),
    ModelError: {ValueError},
    WeightsError: set(),
    ShardingError: {ValueError},
    BatchError: {ValueError},
    DeviceError: {RuntimeError},
    RankDownError: {ConnectionError, OSError},
    SetupError: {ImportError},
}
NAN_ROW = torch.full((1, 16), torch.nan)


def model(name="a", rows=100, **options):
    return collection([Table(name, rows)], **options)


class Scene:
    """What the faults are made from: a model of one table, "a", its plan, and a folder."""

    def __init__(self, fixtures):
        self._fixture = fixtures.getfixturevalue
        self.folder = self._fixture("tmp_path")
        self.plan = plan_for(model(), {"a": table_wise(0)})

    @cached_property
    def sharded(self):
        return shard(model(), self.plan)

    @property
    def client(self):
        return self._fixture("server").client

    @property
    def unreachable_client(self):
        return Client(f"http://{self._fixture('closed_port')}", retries=0)

    def file(self, content):
        path = self.folder / "file"
        path.write_text(content)
        return path

    def checkpoint(self, source):
        save_weights(source, self.folder)
        return self.folder

    def cut_checkpoint(self):
        (file,) = self.checkpoint(model()).glob("weights/*")
        file.write_bytes(file.read_bytes()[:-1])
        return self.folder

    def exported(self, module, *inputs):
        path = self.folder / "model.pt2"
        torch.export.save(torch.export.export(module, inputs), path)
        return path

    def plan_on_a_missing_gpu(self):
        gpu = {"name": "gpu", "compute_device": "cuda", "memory": "1GiB", "devices": [63]}
        return plan_for(model(), {"a": table_wise(("gpu", 0))}, {"device_groups": [gpu]})

    def shard_with_no_room(self):
        def refuse(*_, **__):
            raise OSError(12, "out of memory")

        source = model()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mmap.mmap", refuse)
            shard(source, self.plan)

    def import_runtime(self, *, without=None, torchrec_version=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, "shardplan_torch")
            if without:
                patch.setitem(sys.modules, without, None)
            if torchrec_version:
                package = self.folder / f"torchrec-{torchrec_version}.dist-info"
                package.mkdir()
                (package / "METADATA").write_text(f"Name: torchrec\nVersion: {torchrec_version}\n")
                patch.syspath_prepend(self.folder)
            import shardplan_torch  # noqa: F401

    def shard_with_no_worker(self):
        with remote_cluster(self.folder) as cluster:
            cluster.shard(connect_timeout=0.2)

    @property
    def with_dead_worker(self):
        return self._fixture("with_dead_worker")


def remote_cluster(folder):
    return Cluster(folder, model, plan_for(model(), {"a": table_wise(("farm", 0))}, topology(1)))


@pytest.fixture(scope="module")
def with_dead_worker(tmp_path_factory):
    with remote_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        worker = cluster.start(0)
        sharded = cluster.shard()
        worker.kill()
        yield sharded


@pytest.fixture
def closed_port():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*not_listening.getsockname())


# For each error: some words of the message, and the fault that gives it.
FAULTS = {
    InvalidRequestError: {
        "unknown field": lambda s: Request(**request(batch_sise=1)),
        "cannot be read": lambda s: Request.load(s.folder / "missing.yaml"),
        "must not be empty": lambda s: Topology(device_groups=[]),
        "not a plan": lambda s: Plan.load(s.file("{}")),
        "cannot be written": lambda s: s.plan.save(s.folder / "missing" / "plan.json"),
        "no table": lambda s: show(s.plan, table="b"),
        "must be like http://": lambda s: Client("plans"),
        "64 lower-case": lambda s: s.unreachable_client.get("latest"),
        "must be at least 1": lambda s: s.client.plan(request(rows=0)),
        "must be a Plan": lambda s: shard(model(), "plan.json"),
        "'gathered' or 'sharded'": lambda s: shard(model(), s.plan, output="whole"),
        "Plan.load": lambda s: load_exported("model.pt2", "plan.json", s.folder),
    },
    NoPlanError: {
        "No plan exists": lambda s: make_plan(Request(**request(rows=10**9))),
        "'users'": lambda s: s.client.plan(request(rows=10**9)),
    },
    ServiceError: {
        "Cannot reach": lambda s: s.unreachable_client.topologies(),
        "has no plan": lambda s: s.client.get("0" * 64),
        "Nothing is at this address": lambda s: Client(f"{s.client.url}/elsewhere").topologies(),
    },
    ModelError: {
        "must be a torch.nn.Module": lambda s: describe("model.pt"),
        "has no EmbeddingBagCollection": lambda s: describe(torch.nn.Linear(1, 1)),
        "no sample has feature": lambda s: describe(model(), samples=[make_batch({"b": [[0]]})]),
        "already quantized": lambda s: save_weights(model(), s.folder, data_type="INT4"),
        "Plan again": lambda s: shard(model(rows=99), s.plan),
        "already sharded": lambda s: shard(s.sharded, s.plan),
        "cannot be copied": lambda s: copy.deepcopy(s.sharded),
        "no sharded module": lambda s: update_rows(model(), "a", [0], torch.ones(1, 16)),
        "'b'": lambda s: update_rows(s.sharded, "b", [0], torch.ones(1, 16)),
        "has no workers": lambda s: workers(s.sharded),
        "cannot open": lambda s: load_exported(s.folder / "missing.pt2", s.plan, s.folder),
        "not a program": lambda s: load_exported(s.file("text"), s.plan, s.folder),
        "no sharded lookup": lambda s: load_exported(
            s.exported(torch.nn.ReLU(), torch.ones(1)), s.plan, s.folder
        ),
    },
    WeightsError: {
        "must be a path": lambda s: save_weights(model(), None),
        "cannot write the checkpoint": lambda s: save_weights(model(), s.file("") / "weights"),
        "cannot open the checkpoint": lambda s: shard(model(), s.plan, weights=s.folder),
        "no table": lambda s: shard(model(), s.plan, weights=s.checkpoint(model("b"))),
        "99": lambda s: shard(model(), s.plan, weights=s.checkpoint(model(rows=99))),
        "truncated": lambda s: shard(model(), s.plan, weights=s.cut_checkpoint()),
    },
    ShardingError: {
        "is a string": lambda s: tile_slices(None, (4,)),
        "names no devices": lambda s: tile_slices("{replicated}", (4,)),
        "tiles 2 dimensions": lambda s: tile_slices("{devices=[2,1]0,1}", (4,)),
        "listed twice": lambda s: show("{devices=[2]0,0}", shape=(4,)),
        "no device group is named": lambda s: Mesh(s.plan, "gpu"),
        "has 3 ranks": lambda s: Mesh(s.plan, "host", (3,)),
        "must be a Mesh": lambda s: mark_sharding(torch.ones(4), "host", (0,)),
        "not an axis": lambda s: mark_sharding(torch.ones(4), Mesh(s.plan, "host"), ("x",)),
    },
    BatchError: {
        "is a KeyedJaggedTensor": lambda s: s.sharded(torch.ones(4)),
        "has no feature": lambda s: s.sharded(make_batch({"b": [[0]]})),
        "has id 100": lambda s: s.sharded(make_batch({"a": [[100]]})),
        "int32 or int64": lambda s: s.sharded(make_batch({"a": [[0]]}, dtype=torch.float32)),
        "out of range": lambda s: update_rows(s.sharded, "a", [-1], torch.ones(1, 16)),
        "must have shape": lambda s: update_rows(s.sharded, "a", [0], torch.ones(1, 8)),
        "the new row": lambda s: update_rows(s.sharded, "a", [0], NAN_ROW),
    },
    DeviceError: {
        "runs on cuda:63": lambda s: shard(model(), s.plan_on_a_missing_gpu()),
        "emulate=True": lambda s: mark_sharding(
            torch.ones(4), Mesh(s.plan_on_a_missing_gpu(), "gpu"), (0,)
        ),
        "out of memory": Scene.shard_with_no_room,
    },
    RankDownError: {
        "0.2 s": Scene.shard_with_no_worker,
        "is down": lambda s: s.with_dead_worker(make_batch({"a": [[0]]})),
        "rank 0": lambda s: save_weights(s.with_dead_worker, s.folder / "saved"),
        "'farm'": lambda s: save_weights(s.with_dead_worker, s.folder),
    },
    SetupError: {
        "torchrec is not installed": lambda s: s.import_runtime(without="torchrec"),
        "pip install": lambda s: s.import_runtime(without="fbgemm_gpu"),
        "goes with torch 2.7": lambda s: s.import_runtime(torchrec_version="1.2.0"),
    },
}


@pytest.mark.parametrize(
    ("kind", "words"), [(kind, words) for kind, faults in FAULTS.items() for words in faults]
)
def test_a_fault_raises_exactly_its_error_which_survives_pickling(kind, words, request):
    scene = Scene(request)
    with pytest.raises(ShardplanError) as caught:
        FAULTS[kind][words](scene)
    error = caught.value
    assert type(error) is kind
    assert words in str(error)

    unpickled = pickle.loads(pickle.dumps(error))
    assert (type(unpickled), str(unpickled), vars(unpickled)) == (kind, str(error), vars(error))


@pytest.mark.parametrize("kind", BUILTINS)
def test_an_error_is_caught_by_its_builtins_and_by_no_sibling(kind):
    assert set(kind.__mro__) == {
        *(kind, ShardplanError, *BUILTINS[kind]),
        *(Exception, BaseException, object),
    }


def test_the_tables_have_every_exported_error():
    exported = {getattr(shardplan, name) for name in shardplan.__all__ if name.endswith("Error")}
    assert exported == BUILTINS.keys() == {ShardplanError, *FAULTS}
