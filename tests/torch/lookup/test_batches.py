"""The forms that a batch may take, those that it may not, and what a lookup costs in calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan import BatchError, ShardplanError
from shardplan_torch import counters, shard
from tests.support import builders as b
from tests.support.builders import torchrec
from tests.support.oracle import Oracle

TABLES = [
    b.Table("a", 10),
    b.Table("b", 50, data_type="FP16"),
    b.Table("c", 20, features=("b", "c")),
]
PLACEMENTS = {"a": b.column_wise(0, 1), "b": b.row_wise(1, 0), "c": b.data_parallel(2, 3)}


GPUS = {"device_groups": [{**b.TOPOLOGY["device_groups"][0], "compute_device": "cuda"}]}


def sharded(
    pooled=True, tables=TABLES, placements=PLACEMENTS, on_bad_id="raise", cuda=False, **options
):
    source = b.collection(tables, pooled, **options)
    plan = b.plan_for(source, placements, GPUS if cuda else b.TOPOLOGY)
    return shard(source, plan, on_bad_id=on_bad_id, emulate=True), Oracle(source)


@pytest.fixture(scope="module", params=["bags", "sequences", "cuda bags", "cuda sequences"])
def pair(request):
    cuda = "cuda" in request.param
    return sharded("bags" in request.param, cuda=cuda, weighted=True, need_indices=True)


def batch_of(values=(1, 2, 3), lengths=(1, 1, 1), keys="abc", **fields):
    fields = {"weights": torch.ones(len(values)), **fields}
    return torchrec.KeyedJaggedTensor(
        list(keys), torch.as_tensor(values), lengths=torch.as_tensor(lengths), **fields
    )


@pytest.mark.parametrize("size", [3, 300])
def test_offsets_strided_tensors_and_other_number_types(pair, size):
    model, oracle = pair
    plain = b.random_batch(TABLES, size)

    def strided(tensor):
        return torch.stack([tensor, -tensor], 1)[:, 0]

    values, weights, lengths = plain.values(), plain.weights(), plain.lengths()
    for fields in (
        {"values": values, "weights": weights, "offsets": plain.offsets()},
        {"values": strided(values), "weights": strided(weights), "lengths": strided(lengths)},
        {"values": values.short(), "weights": weights.double(), "lengths": lengths.to(torch.uint8)},
        {"values": values, "weights": weights.clone().requires_grad_(), "lengths": lengths.long()},
    ):
        batch = torchrec.KeyedJaggedTensor(plain.keys(), **fields)
        before = dict(vars(batch))
        oracle.check(model(batch), plain)
        assert all(vars(batch)[name] is value for name, value in before.items())


def test_no_ids_written_as_an_empty_float_tensor(pair):
    model, oracle = pair
    batch = batch_of(torch.tensor([]), [0] * 6)
    oracle.check(model(batch), batch)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (batch_of(keys="xyc"), "no feature 'a', 'b', which"),
        (batch_of([], [], keys=""), "no feature 'a', 'b', 'c'"),
        (batch_of([1] * 4, [1] * 4, keys="abcb"), "feature 'b' more than once"),
        (batch_of(lengths=[1, 1, 1, 0]), "4 lengths for 3 keys"),
        (batch_of(lengths=[1, 1, 2]), "lengths add up to 4, but it has 3 ids"),
        (batch_of(lengths=[1, 1, 0]), "lengths add up to 2, but it has 3 ids"),
        (batch_of(lengths=[2, -1, 2]), "feature 'b' has a bag of length -1"),
        (batch_of(lengths=[2**62] * 4 + [0, 3]), "feature 'a' has a bag of length 46116"),
        (batch_of([1.0, 2.0, 3.0]), "values must be int32 or int64, not torch.float32"),
        (batch_of([[1], [2], [3]], weights=torch.ones(3, 1)), "values must have one dimension"),
        (batch_of(torch.ones(3, dtype=torch.long, device="meta")), "meta device"),
        (batch_of([1, 20, 3]), "feature 'b' has id 20, but table 'c' has rows 0 to 19"),
        (
            batch_of([1] * 4, [1] * 4, stride_per_key_per_rank=[[1], [2], [2]]),
            "and strides",
        ),
        ({"a": [1]}, "a KeyedJaggedTensor, not a dict"),
    ],
)
def test_a_bad_batch_is_named_and_the_next_is_served(pair, batch, message):
    model, oracle = pair
    with pytest.raises(ShardplanError, match=message):
        model(batch)
    oracle.check(model(batch_of()), batch_of())


@pytest.mark.parametrize("weights", [None, torch.ones(2)])
def test_a_weighted_module_needs_a_weight_for_each_id(weights):
    with pytest.raises(ShardplanError, match="needs a weight for each of its 3 ids"):
        sharded(weighted=True)[0](batch_of(weights=weights))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("bad", [-1, 20])
def test_one_bad_id_among_many_and_beside_empty_features(pair, bad, dtype):
    batch = b.make_batch({"a": [[]], "c": [[3] * 3000 + [bad]], "b": [[]]}, [1.0] * 3001, dtype)
    with pytest.raises(ShardplanError, match=f"feature 'c' has id {bad},"):
        pair[0](batch)


def test_an_id_is_zeroed_only_for_the_tables_that_it_is_beyond():
    model, oracle = sharded(False, on_bad_id="zero", need_indices=True)
    before = counters()["bad_ids"]
    result = model(batch := batch_of([1, 30, 3]))
    oracle.check(result, batch)
    assert result["b@b"].values().any()
    assert not result["b@c"].values().any()
    assert result["b@c"].weights().tolist() == [30]
    assert counters()["bad_ids"] == before + 1


def test_a_sequence_output_is_a_jagged_tensor_like_any_other_and_shares_nothing_with_the_input():
    tables = [b.Table("a")]
    model, _ = sharded(False, tables, {"a": b.table_wise(0)}, need_indices=True)
    batch = b.make_batch({"a": [[5] * 200, [6]]})
    jagged = model(batch)["a"]
    made = torchrec.JaggedTensor(jagged.values(), jagged.weights(), jagged.lengths())
    assert type(jagged) is type(made)
    assert vars(jagged).keys() == vars(made).keys()
    assert all(vars(jagged)[name] is value for name, value in vars(made).items())
    assert jagged.offsets().tolist() == [0, 200, 201]
    jagged.weights().zero_()
    jagged.lengths().zero_()
    assert (batch.values().sum(), batch.lengths().sum()) == (1006, 201)


def test_outputs_feed_layers_that_keep_gradients(pair):
    result = pair[0](batch_of())["a"]
    values = result if isinstance(result, torch.Tensor) else result.values()
    layer = torch.nn.Linear(16, 1, bias=False)
    layer(values).sum().backward()
    assert torch.equal(layer.weight.grad, values)


def test_threads_with_their_own_key_orders_and_sizes(pair):
    model, oracle = pair
    batches = [b.random_batch(TABLES, 1 + seed % 40, seed, shuffle=True) for seed in range(60)]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(model, batches))
    for result, batch in zip(results, batches, strict=True):
        oracle.check(result, batch)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(("data_type", "cuda"), [("FP32", False), ("FP16", False), ("FP32", True)])
def test_a_bad_id_in_a_table_of_one_column_spoils_no_later_row(pooled, data_type, cuda):
    tables = [b.Table("a", 9, 1, data_type)]
    model, oracle = sharded(pooled, tables, {"a": b.table_wise(0)}, "zero", cuda)
    batch = b.make_batch({"a": [[2], [-1], [4]]})
    oracle.check(model(batch), batch)


@pytest.mark.parametrize("placement", [b.table_wise(0), b.row_wise(("gpu", 0), 0)])
def test_a_bad_ids_weight_is_not_read(placement):
    source = b.collection([b.Table("a")], weighted=True)
    plan = b.plan_for(source, {"a": placement}, b.MIXED_TOPOLOGY)
    result = shard(source, plan, emulate=True, on_bad_id="zero")(
        b.make_batch({"a": [[3, -1]]}, [1, torch.nan])
    )
    assert torch.equal(result.values(), source(b.make_batch({"a": [[3]]}, [1.0])).values())


def test_an_answer_of_two_billion_elements_from_fbgemm_is_refused():
    tables = [b.Table("a", 2, 2048), b.Table("b", 2, 2048, "FP16")]
    source = b.collection(tables, pooled=False)
    places = dict.fromkeys("ab", b.table_wise(("gpu", 0)))
    model = shard(source, b.plan_for(source, places, b.MIXED_TOPOLOGY), emulate=True)
    batch = batch_of(torch.zeros(2**20 + 1, dtype=torch.int32), [2**20, 1], "ab")
    with pytest.raises(BatchError, match=r"module '' .* 1,048,577 x 2048 .* table 'a'.* split the"):
        model(batch)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "int_nbit_split_embedding" in str(operator):
            self.buffers.append(args[0].data_ptr())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("pooled", [True, False])
def test_one_call_of_fbgemm_per_rank_whatever_the_types_and_poolings(pooled):
    kinds = "INT8", "INT4", "FP16", "FP32"  # INT2 tables have a call of their own
    tables = [
        b.Table(f"t{i}", data_type=kinds[i % 4], pooling=["SUM", "MEAN"][i % 2]) for i in range(10)
    ]
    placements = {t.name: b.table_wise(i % 3) for i, t in enumerate(tables)}
    model, _ = sharded(pooled, tables, placements | {"t4": b.row_wise(0, 1, 2, 0)}, cuda=True)
    with KernelCalls() as calls:
        model(b.random_batch(tables, 50))
    assert len(calls.buffers) == len(set(calls.buffers)) == 3
