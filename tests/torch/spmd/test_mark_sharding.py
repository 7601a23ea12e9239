import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from shardplan import Request, ShardplanError, evaluate, tile_slices
from shardplan_torch import Mesh, counters, mark_sharding
from tests.support.xla_tilings import CASES


def plan_with(ranks, **group):
    table = {"name": "t", "num_embeddings": 8, "embedding_dim": 8}
    host = {"name": "host", "compute_device": "cpu", "memory": "1GiB"}
    request = Request(
        model={"modules": [{"kind": "embedding_bag", "tables": [table]}]},
        topology={"device_groups": [host, {**host, "name": "g", "world_size": ranks, **group}]},
        batch_size=4,
    )
    shards = [{"table": "t", "rank": 0, "offsets": [0, 0], "sizes": [8, 8]}]
    return evaluate(
        request, [{"sharding_type": "table_wise", "device_group": "host", "shards": shards}]
    )


@pytest.fixture(scope="module")
def mesh():
    return Mesh(plan_with(4), "g", (2, 2), ("x", "y"))


def assert_pieces_follow_the_string(marked, tensor):
    held = tile_slices(marked.sharding, tensor.shape, range(len(marked.pieces)))
    for rank, (piece, tile) in enumerate(zip(marked.pieces, marked.tiles, strict=True)):
        assert torch.equal(piece, tensor[tuple(slice(*span) for span in held[rank])])
        assert tile == ("g", rank, held[rank], piece.nbytes)
    assert torch.equal(marked.full(), tensor)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_strings_and_pieces_are_xlas(case):
    plan = plan_with(len(case["mesh_device_ids"]))
    tensor = torch.randn(case["shape"])
    mesh = Mesh(plan, "g", case["mesh_shape"], case["axis_names"])
    marked = mark_sharding(tensor, mesh, case["partition_spec"])
    assert marked.sharding == case["hlo_sharding"]
    assert_pieces_follow_the_string(marked, tensor)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("spec", "sharding"),
    [
        ((0, 1), "{devices=[2,2]3,1,0,2}"),
        ((1, 0), "{devices=[2,2]3,0,1,2}"),
        ((None, 1), "{devices=[1,2,2]3,0,1,2 last_tile_dim_replicate}"),
        ((None, None), "{replicated}"),
    ],
)
def test_ranks_fill_the_mesh_in_the_order_given(mesh, spec, sharding, compiled):
    custom, tensor = Mesh(plan_with(4), "g", (2, 2), ranks=[3, 1, 0, 2]), torch.randn(5, 6)
    mark = (
        torch.compile(mark_sharding, backend="eager", fullgraph=True) if compiled else mark_sharding
    )
    marked = mark(tensor, custom, spec)
    held = tile_slices(sharding, tensor.shape, range(4))
    assert marked.sharding == sharding
    assert [tile.rank for tile in marked.tiles] == [3, 1, 0, 2]
    for piece, tile in zip(marked.pieces, marked.tiles, strict=True):
        assert tile.slices == held[tile.rank]
        assert torch.equal(piece, tensor[tuple(slice(*span) for span in tile.slices)])
    assert mark_sharding(marked, custom, spec) is marked
    assert_pieces_follow_the_string(mark_sharding(marked, mesh, spec), tensor)


@pytest.mark.parametrize("ranks", [[0, 1, 2], [0, 1, 2, 2], [1, 2, 3, 4], "0123"])
def test_a_mesh_has_each_rank_once(ranks):
    with pytest.raises(ShardplanError, match="ranks must"):
        Mesh(plan_with(4), "g", ranks=ranks)


@pytest.mark.parametrize("shape", [(2, 3, 2), (3, 1, 4)])
def test_every_spec_on_three_axes_puts_each_piece_where_its_coordinates_say(shape):
    mesh, tensor = Mesh(plan_with(12), "g", shape), torch.randn(13, 7)
    orders = [order for used in range(4) for order in itertools.permutations(range(3), used)]
    for spec in [(order[:cut], order[cut:]) for order in orders for cut in range(len(order) + 1)]:
        marked = mark_sharding(tensor, mesh, spec)
        assert_pieces_follow_the_string(marked, tensor)
        for tile, place in zip(marked.tiles, itertools.product(*map(range, shape)), strict=True):
            for size, axes, (start, _) in zip(tensor.shape, spec, tile.slices, strict=True):
                index, count = 0, 1
                for axis in axes:
                    index, count = index * shape[axis] + place[axis], count * shape[axis]
                assert start == min(index * -(-size // count), size)


@pytest.mark.parametrize(
    ("tensor", "spec", "layout"),
    [
        (torch.tensor(3), (), "replicated"),
        (torch.zeros(0, 4), ("x", None), "shard_batch"),
        (torch.arange(12).view(4, 3).T, (None, ("y", 0)), "shard_columns"),
        (torch.rand(2, 3, 5).bfloat16(), (None, "y", "x"), "tiled"),
    ],
)
def test_any_rank_type_and_stride(mesh, tensor, spec, layout):
    marked = mark_sharding(tensor, mesh, spec)
    assert (marked.shape, marked.dtype, marked.layout) == (tensor.shape, tensor.dtype, layout)
    assert_pieces_follow_the_string(marked, tensor)


def test_each_rank_has_memory_of_its_own(mesh):
    tensor = torch.ones(4, 4)
    pieces = mark_sharding(tensor, mesh, (None, None)).pieces
    assert len({held.untyped_storage().data_ptr() for held in [tensor, *pieces]}) == 5


def test_a_matching_layout_is_no_work_and_another_is_one_gather(mesh):
    tensor = torch.randn(5, 6)
    marked = mark_sharding(tensor, mesh, ("x", None))
    before = counters()
    assert mark_sharding(marked, mesh, (0, None)) is marked
    from_copies = mark_sharding(mark_sharding(tensor, mesh, (None, None)), mesh, ("y", "x"))
    assert counters() == before
    moved = mark_sharding(marked, mesh, ("y", None))
    assert counters()["gathers"] == before["gathers"] + 1
    assert counters()["gathered_bytes"] == before["gathered_bytes"] + tensor.nbytes
    assert_pieces_follow_the_string(moved, tensor)
    assert_pieces_follow_the_string(from_copies, tensor)


def test_gathers_from_several_threads_are_all_counted(mesh):
    marked, before = mark_sharding(torch.ones(4, 4), mesh, ("x", "y")), counters()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: marked.full(), range(400)))
    assert counters()["gathers"] == before["gathers"] + 400
    assert counters()["gathered_bytes"] == before["gathered_bytes"] + 400 * 64


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (("x",), "has 1 entries, and the tensor has 2 dimensions"),
        ("xy", "a tuple with an entry for each of the tensor's 2 dimensions"),
        ((2, None), "2 is not an axis of the mesh, which has 2"),
        ((-1, None), "-1 is not an axis"),
        ((True, None), "True is not an axis"),
        (("z", None), r"'z' is not an axis.*\('x', 'y'\)"),
        (("x", (1, 0)), "uses mesh axis 0 2 times"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_numbers(mesh, spec, message):
    with pytest.raises(ShardplanError, match=message):
        mark_sharding(torch.ones(4, 4), mesh, spec)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("g", (3, 2)), r"shape \(3, 2\) has 6 ranks, and device group 'g' has 4"),
        (("g", (-2, -2)), "negative"),
        (("g", (2, 2), ("x",)), "1 axis names for the 2 axes"),
        (("g", (2, 2), ("x", "x")), "must differ"),
        (("g", (2, 2), "xy"), "a tuple of strings"),
        (("hots",), "no device group is named 'hots': only ..host"),
    ],
)
def test_a_wrong_mesh_is_refused_with_the_numbers(arguments, message):
    with pytest.raises(ShardplanError, match=message):
        Mesh(plan_with(4), *arguments)


def test_a_mesh_never_stands_in_for_a_device_unasked():
    plan = plan_with(2, compute_device="cuda", devices=[98, 99])
    with pytest.raises(ShardplanError, match="emulate=True"):
        Mesh(plan, "g")
    assert Mesh(plan, "g", emulate=True).devices == (torch.device("cpu"),) * 2
    with pytest.raises(ShardplanError, match="'g' is remote"):
        Mesh(plan_with(2, remote=True), "g")


def test_terms_that_are_no_sum_are_refused(mesh):
    marked = mark_sharding(torch.ones(3, 4), mesh, ("x", "y"))
    with pytest.raises(ShardplanError, match="1 terms for 4 pieces"):
        marked.partial(marked.pieces[:1])
    with pytest.raises(ShardplanError, match=r"\[2, 2\] of torch.float32 and \[1, 2\]"):
        marked.partial(marked.pieces)


@pytest.mark.parametrize(
    "sharding", ["{replicated}", "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}"]
)
def test_mark_sharding_passes_opcheck(sharding):
    arguments = (torch.randn(5, 6, requires_grad=True), sharding, "cpu,cpu,cpu,cpu")
    results = torch.library.opcheck(torch.ops.shardplan.mark_sharding.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("kind", "grid", "positions", "divisor", "shape"),
    [
        ("tiles", [1, 2], [], None, [2, 6]),
        ("sums", [], [], torch.tensor([[2.0], [3.0]]), [2, 3]),
        ("rows", [], [torch.tensor([4, 0]), torch.tensor([1, 3])], None, [5, 3]),
    ],
)
def test_gather_passes_opcheck(kind, grid, positions, divisor, shape):
    pieces = [torch.randn(2, 3, requires_grad=True) for _ in range(2)]
    arguments = (pieces, kind, grid, positions, divisor, shape, torch.float32, torch.device("cpu"))
    results = torch.library.opcheck(torch.ops.shardplan.gather.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_gradients_flow_through_pieces_and_copies(mesh):
    def loss(tensor):
        marked = mark_sharding(tensor, mesh, (None, "y"))
        return marked.full(), marked.partial([piece**2 for piece in marked.pieces]).full()

    assert torch.autograd.gradcheck(loss, torch.randn(3, 4, dtype=torch.double, requires_grad=True))


class Marking(torch.nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh, self.dense = mesh, torch.nn.Linear(6, 6)

    def forward(self, x):
        by_batch = mark_sharding(self.dense(x), self.mesh, (("x", "y"), None))
        by_columns = mark_sharding(by_batch, self.mesh, (None, "y"))
        return by_columns.full() + x, by_batch


def assert_same(got, expected):
    assert got[1].sharding == expected[1].sharding
    torch.testing.assert_close((got[0], got[1].pieces), (expected[0], expected[1].pieces))


def marks_in(graph):
    return [node.args[1] for node in graph.nodes if "mark_sharding" in str(node.target)]


MARKS = ["{devices=[4,1]<=[4]}", "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}"]


def test_one_compiled_graph_shows_the_marks_and_serves_every_batch(mesh):
    torch._dynamo.reset()
    model, backend = Marking(mesh), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for size in (8, 2, 3, 5, 9, 10, 55):
        x = torch.randn(size, 6)
        expected, before = model(x), counters()
        assert_same(compiled(x), expected)
        assert counters()["gathers"] == before["gathers"] + 2
        assert counters()["gathered_bytes"] == before["gathered_bytes"] + 2 * x.nbytes
    assert backend.frame_count == 1
    assert marks_in(backend.graphs[0].graph) == MARKS


def test_a_compiled_function_takes_a_sharded_and_any_mesh(mesh):
    torch._dynamo.reset()
    compiled = torch.compile(mark_sharding, fullgraph=True, backend="aot_eager")
    tensor = torch.randn(9, 8)
    marked = mark_sharding(tensor, mesh, ("x", None))
    for other, spec in [(mesh, (0, None)), (Mesh(plan_with(4), "g", (4, 1)), (1, 0))]:
        moved = compiled(marked, other, spec)
        assert moved.sharding == mark_sharding(tensor, other, spec).sharding
        assert_pieces_follow_the_string(moved, tensor)
    with pytest.raises(Exception, match="3 is not an axis of the mesh"):
        compiled(marked, mesh, (3, None))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_shows_the_marks_and_serves_every_batch(mesh, strict):
    model, saved = Marking(mesh), io.BytesIO()
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.randn(8, 6),), dynamic_shapes=batch, strict=strict)
    torch.export.save(program, saved)
    loaded = torch.export.load(saved)
    assert marks_in(loaded.graph) == MARKS
    for size in (1, 5, 33):
        x = torch.randn(size, 6)
        assert_same(loaded.module()(x), model(x))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_pieces_are_on_their_ranks_devices():
    ranks = torch.cuda.device_count()
    tensor = torch.randn(9, 8)
    marked = mark_sharding(tensor, Mesh(plan_with(ranks, compute_device="cuda"), "g"), (0, None))
    assert [piece.device.index for piece in marked.pieces] == list(range(ranks))
    assert torch.equal(marked.full(), tensor)
