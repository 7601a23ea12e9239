"""A worker refuses what its own launcher would never send, or more than it has room for."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardplan import RankDownError
from shardplan_api._cli import main
from shardplan_torch import counters
from shardplan_torch._remote import listener
from shardplan_torch._remote.wire import HEADER, LOOK_UP, READ, SERVICE, Header, pack
from shardplan_torch._remote.worker import requests
from shardplan_torch._remote.worker.shards import Shards
from tests.support.builders import Table, table_wise
from tests.support.cluster import farm, health, metric
from tests.support.network import channel_to
from tests.support.processes import wait_for
from tests.support.remote_models import check, cluster_of

# One kernel with two features, whose answer has 128 bytes for each sample.
TABLES = [Table("small", rows=10, data_type="FP32"), Table("large", rows=100, data_type="FP32")]
FINGERPRINT = 748345481250401308
PLACEMENTS = {table.name: table_wise(*farm(0)) for table in TABLES}


class Served:
    """A worker, a launcher of it, and a channel for requests that no launcher would send."""

    def __init__(self, cluster, **options):
        self.cluster, self.worker = cluster, cluster.listen(0, **options)
        self.model = cluster.connect([self.worker])
        self.channel = channel_to(self.worker.address, cluster.weights)

    def request(self, payload, edit=None, **announced):
        (rank,) = self.model.engine.ranks.values()
        header = Header(7, rank.layout.fingerprint, *rank.links.version, 0, len(payload))
        request = bytearray(pack(header._replace(**announced), list(map(np.asarray, payload))))
        if edit:
            np.frombuffer(request, np.int64, offset=HEADER.size)[edit[0]] = edit[1]
        return bytes(request)

    def send(self, method, payload, options, timeout=90):
        call = self.channel.unary_unary(f"/{SERVICE}/{method}")
        return call.future(self.request(payload, **options), timeout)

    def check(self):
        check(self.model, self.cluster.oracle, tables=TABLES)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with cluster_of(tmp_path_factory.mktemp("guards"), TABLES, PLACEMENTS) as cluster:
        yield (made := Served(cluster))
        made.channel.close()


@pytest.fixture
def own(tmp_path):
    with cluster_of(tmp_path, TABLES, PLACEMENTS) as cluster:
        yield cluster


def lookup(ids=(1, 2), offsets=(0, 1, 2), weights=(), kernel=0, as_rows=None, **options):
    as_rows = np.empty(0, bool) if as_rows is None else as_rows
    arrays = [[kernel], ids, offsets, np.array(weights, np.float32), as_rows]
    return LOOK_UP, arrays, {"answer_bytes": 128} | options


BAD_REQUESTS = {
    "it is for other shards": lookup(layout=1),
    f"{2**41} bytes are beyond the limit": lookup(answer_bytes=2**41),
    "-8 bytes are beyond": lookup(answer_bytes=-8),
    "the answer has 128 bytes, and the header announced 64": lookup(answer_bytes=64),
    "cannot have 1000 arrays": lookup(arrays=1000),
    "cannot have -1 arrays": lookup(arrays=-1),
    "cannot have 9 arrays": (LOOK_UP, [[0, 0], *lookup()[1][1:] * 2], {}),
    "no type of array has the code 9": lookup(edit=(0, 9)),
    "length 1000 does not fit": lookup(edit=(3, 1000)),
    "length -1 does not fit": lookup(edit=(3, -1)),
    "and its arrays": lookup(edit=(3, 1)),
    "0 arrays do not make": (READ, [], {}),
    "1 arrays do not make": (LOOK_UP, [[0]], {}),
    "no kernel or shard 1": lookup(kernel=1),
    "no kernel or shard -1": lookup(kernel=-1),
    "id 10 is out of range": lookup(ids=[10, 2]),
    "id 11 is out of range": lookup(ids=[11, 2], as_rows=[True, True]),
    "id 100 is out of range": lookup(ids=[50, 100], offsets=[0, 0, 2]),
    "id 50 is out of range": lookup(ids=[1, 50], offsets=[0, 2, 2]),
    "id -2 is out of range": lookup(ids=[1, -2]),
    "id -3 is out of range": lookup(np.array([1, -3], np.int32), np.arange(3, dtype=np.int32)),
    "float32, int64": lookup(ids=np.ones(2, np.float32)),
    "int32, int64": lookup(ids=np.ones(2, np.int32)),
    "2 offsets do not make bags": lookup(offsets=[0, 2]),
    "0 offsets do not make bags": lookup(offsets=np.empty(0, np.int64)),
    "do not rise from 0 to the 2 ids": lookup(offsets=[0, 3, 2]),
    "do not rise from 0": lookup(offsets=[1, 1, 2]),
    "do not rise": lookup(offsets=[0, 1, 5]),
    "1 weights do not go with 2 ids": lookup(weights=[1]),
    "3 marks do not say": lookup(as_rows=[True] * 3),
    "2 marks do not say": lookup(as_rows=[1, 1]),
    "marks do not say which": lookup(as_rows=np.array([2, 0], np.uint8).view(bool)),
    "no kernel or shard 2": (READ, [[2], [0, 1]], {}),
    "has no row 500": (READ, [[0], [5, 500]], {}),
    "has no row -1": (READ, [[0], [-1]], {}),
    "its rows as int64": (READ, [[0], np.ones(1, np.float32)], {}),
}


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_a_bad_request_is_refused_and_changes_nothing(served, message):
    refused = served.send(*BAD_REQUESTS[message])
    assert (refused.code(), message in refused.details()) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        True,
    )
    served.check()
    assert served.worker.log().count("serving the launcher") == 1


def test_garbled_requests_are_answered_or_refused_and_the_log_stays_short(served):
    rng, call = np.random.default_rng(0), served.channel.unary_unary(f"/{SERVICE}/{LOOK_UP}")
    for _ in range(400):
        request = np.frombuffer(bytearray(served.request(lookup()[1], answer_bytes=128)), np.uint8)
        request[rng.integers(32, len(request), 2)] = rng.choice([0, 1, 2, 127, 255], 2)
        cut = rng.integers(len(request)) if rng.random() < 0.1 else None
        code = call.future(request[:cut].tobytes(), 90).code()
        assert code in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)
    served.check()
    assert len(served.worker.log().splitlines()) < 80
    assert "Traceback" not in served.worker.log()


def test_the_bytes_of_protocol_1_are_still_understood(served):
    """If this must change, so must `PROTOCOL`."""
    version = next(iter(served.model.engine.ranks.values())).links.version
    words = [7, FINGERPRINT, *version, 128, 5, 2, 1, 2, 2, 2, 3, 3, 0, 0, 2, 0, 1, 2, 0, 1, 2, 256]
    call = served.channel.unary_unary("/shardplan.Remote/LookUp")
    answer = np.frombuffer(call(np.array(words, "<i8").tobytes()), "<f4").reshape(2, 16)
    rows = served.cluster.oracle.weights
    assert answer.tolist() == [rows["large"][2].tolist(), rows["small"][1].tolist()]
    offer = json.loads(
        served.channel.unary_unary("/shardplan.Remote/Greet")(b'{"protocol": 1, "new": 0}')
    )
    assert (offer["protocol"], offer["layout"], offer["rank"]) == (1, FINGERPRINT, 0)


def test_it_serves_the_standard_health_check(served):
    wait_for(lambda: health(served.worker)[0] == 200)
    for service in ("", SERVICE):
        reply = HealthStub(served.channel).Check(HealthCheckRequest(service=service), timeout=90)
        assert reply.status == HealthCheckResponse.SERVING


def test_the_health_check_shows_a_drain(own):
    with (served := Served(own)).channel:
        statuses = HealthStub(served.channel).Watch(HealthCheckRequest(), timeout=90)
        assert next(statuses).status == HealthCheckResponse.SERVING
        served.worker.signal(15)
        assert next(statuses).status == HealthCheckResponse.NOT_SERVING


def with_slow_kernels(arguments):
    """Two lookups run at once, each for half a second."""

    def slowly(*given, look_up=Shards.look_up):
        print("a kernel runs", file=sys.stderr)
        time.sleep(0.5)
        return look_up(*given)

    Shards.look_up, requests.cores = slowly, lambda: 1
    main(arguments)


def test_a_request_whose_deadline_passes_while_it_waits_is_not_run(own):
    with (served := Served(own, command=with_slow_kernels)).channel:
        first = [served.send(*lookup()) for _ in range(2)]
        served.worker.says("a kernel runs", 2)
        late = [served.send(*lookup(), timeout=0.1) for _ in range(10)]
        assert {call.code() for call in late} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        assert {call.code() for call in first} == {grpc.StatusCode.OK}
        served.check()
        assert served.worker.log().count("a kernel runs") == 3


def test_past_a_launchers_share_its_requests_are_refused_at_once_and_others_are_served(own):
    with (served := Served(own, command=with_slow_kernels)).channel:
        calls = [served.send(*lookup()) for _ in range(100)]
        wait_for(lambda: sum(call.done() and bool(call.exception()) for call in calls) >= 25)
        refused = [call for call in calls if call.done() and call.exception()]
        assert {call.code() for call in refused} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert sum(not call.done() for call in calls) > 40
        for call in calls:
            call.cancel()
        served.check()
        assert counters(served.model)["rank_errors"] == 0


def test_answers_that_are_never_taken_hold_only_so_much(own):
    with (served := Served(own)).channel:
        bags = 800_000  # of 128 bytes each
        method, arrays, options = lookup(
            np.empty(0, np.int32), np.zeros(2 * bags + 1, np.int32), answer_bytes=128 * bags
        )
        # Unlike a unary call, this one leaves its answer with the worker until it is read.
        ask, request = (
            served.channel.unary_stream(f"/{SERVICE}/{method}"),
            served.request(arrays, **options),
        )
        calls = [ask(request, 90) for _ in range(8)]
        wait_for(lambda: metric(served.worker, "shardplan_errors_total") == 5)
        served.check()
        assert metric(served.worker, "shardplan_lookups_total") <= 4
        assert sum(call.cancel() for call in calls) >= 3


def with_little_room(arguments):
    requests._LAUNCHERS_BYTES = 1
    main(arguments)


def test_a_launcher_waits_for_a_worker_that_has_no_room(own):
    with (
        (served := Served(own, command=with_little_room)).channel,
        ThreadPoolExecutor(8) as threads,
    ):
        list(threads.map(lambda _: served.check(), range(100)))
    assert counters(served.model)["rank_errors"] > 0


def of_a_later_protocol(arguments):
    listener.PROTOCOL = 2
    main(arguments)


def test_another_protocol_is_refused_with_both_numbers(own):
    worker, both = (
        own.listen(0, command=of_a_later_protocol),
        "the worker has protocol 2 and the launcher has protocol 1",
    )
    with pytest.raises(RankDownError, match=both):
        own.connect([worker])
    worker.says(both)
