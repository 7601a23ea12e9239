"""A worker refuses what its own launcher would never send, and lives."""

from datetime import timedelta
from itertools import count

import numpy as np
import pytest
import torch

from shardplan_torch._remote.wire import (
    HEADER,
    INBOX_TAG,
    MAGIC,
    RECEIPT,
    Header,
    Kind,
    pack,
    tag_of,
)
from tests.support.builders import Table, table_wise
from tests.support.cluster import farm
from tests.support.remote_models import check, cluster_of

# One kernel with two features, whose answer has 128 bytes for each sample.
TABLES = [Table("small", rows=10, data_type="FP32"), Table("large", rows=100, data_type="FP32")]
NUMBERS = count(10**6)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    placements = {table.name: table_wise(*farm(0)) for table in TABLES}
    with cluster_of(tmp_path_factory.mktemp("guards"), TABLES, placements) as cluster:
        yield cluster.start_all(), cluster.shard()


def refusal(model, kind, payload, edit=None, **announced):
    (rank,) = model.engine.ranks.values()
    link, request = rank.replicas.callers[0].link, pack([np.asarray(array) for array in payload])
    sizes = len(payload), len(request) - HEADER.size, 0, 0
    header = Header(MAGIC, next(NUMBERS), 0, kind, *sizes, *rank.replicas.version)
    HEADER.pack_into(request, 0, *header._replace(**announced))
    if edit:
        position, value = edit
        np.frombuffer(request, np.int64, offset=HEADER.size)[position] = value
    receipt = torch.zeros(RECEIPT.size, dtype=torch.uint8)
    arrival = link.receive(receipt, tag_of(header.number) + 1)
    link.send(torch.frombuffer(request, dtype=torch.uint8), INBOX_TAG).wait(timedelta(seconds=90))
    arrival.wait(timedelta(seconds=90))
    return RECEIPT.unpack(receipt.numpy().tobytes())[-1].rstrip(b"\0").decode()


def lookup(ids=(1, 2), offsets=(0, 1, 2), weights=(), kernel=0, **options):
    arrays = [[kernel], ids, offsets, np.array(weights, np.float32)]
    return Kind.LOOKUP, arrays, {"answer_bytes": 128} | options


BAD_REQUESTS = {
    "not one of shardplan's": lookup(magic=1),
    "header is not one": (99, [], {}),
    f"{2**40} bytes are beyond the limit": lookup(payload_bytes=2**40),
    f"{2**41} bytes are beyond the limit": lookup(answer_bytes=2**41),
    "-8 bytes are beyond": lookup(payload_bytes=-8),
    "the answer has 128 bytes, and the header announced 64": lookup(answer_bytes=64),
    "cannot have 1000 arrays": (Kind.PING, [], {"arrays": 1000}),
    "cannot have 9 answers": lookup(answers=9, version=5),
    "the answer has 8192 bytes": (Kind.OFFER, [], {"answer_bytes": 8}),
    "no type of array has the code 9": lookup(edit=(0, 9)),
    "length 1000 does not fit": lookup(edit=(3, 1000)),
    "length -1 does not fit": lookup(edit=(3, -1)),
    "and its arrays": lookup(edit=(3, 1)),
    "1 arrays do not make": (Kind.LOOKUP, [[0]], {}),
    "no kernel or shard 1": lookup(kernel=1),
    "no kernel or shard -1": lookup(kernel=-1),
    "id 10 is out of range": lookup(ids=[10, 2]),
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
    "no kernel or shard 2": (Kind.READ, [[2], [0, 1]], {}),
    "has no rows [5, 500]": (Kind.READ, [[0], [5, 500]], {}),
}


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_a_bad_request_is_refused_and_changes_nothing(served, message):
    cluster, model = served
    kind, arrays, options = BAD_REQUESTS[message]
    assert message in refusal(model, kind, arrays, **options)
    check(model, cluster.oracle, tables=TABLES)
    assert cluster.workers[0].log().count("serving the launcher") == 1
