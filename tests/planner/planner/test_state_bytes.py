"""What a module holds beside its tables counts against the launcher's memory."""

import pytest

from shardplan import InvalidRequestError, NoPlanError, Plan, Request, make_plan

GPU = {"name": "gpu", "compute_device": "cuda", "memory": "1GiB"}
HOST = {"name": "host", "compute_device": "cpu", "world_size": 2, "memory": ["1GiB", "3GiB"]}
FARM = {"name": "farm", "compute_device": "cpu", "memory": "1GiB", "remote": True}


def request_with(groups, **module):
    table = {"name": "t", "num_embeddings": 1000, "embedding_dim": 16}
    model = {"modules": [{"kind": "embedding_bag", "tables": [table], **module}]}
    return Request(model=model, topology={"device_groups": groups})


def added_bytes(groups, size):
    plans = make_plan(request_with(groups)), make_plan(request_with(groups, state_bytes=size))
    pairs = zip(*(plan.ranks for plan in plans), strict=True)
    return [new.buffer_bytes - old.buffer_bytes for old, new in pairs]


def test_the_launchers_cpu_ranks_share_it_by_their_room():
    gpu, small, large, farm = added_bytes([GPU, HOST, FARM], "2GiB")
    assert (gpu, small + large, farm) == (0, 2 << 30, 0)
    assert large / small == pytest.approx(3, 0.01)


def test_it_counts_nowhere_if_the_topology_lacks_the_launchers_memory():
    assert added_bytes([GPU, FARM], "2GiB") == [0, 0]


def test_it_is_named_when_it_does_not_fit():
    with pytest.raises(NoPlanError, match="'host' holds a share of the modules' state_bytes") as no:
        make_plan(request_with([GPU, HOST], state_bytes="5GiB"))
    assert no.value.remedies


@pytest.mark.parametrize("size", ["96B", "1MiB"])
def test_a_plan_has_it_only_if_it_is_set(size):
    without = make_plan(request_with([HOST]))
    assert "state_bytes" not in without.to_json()
    assert make_plan(request_with([HOST], state_bytes=0)).id == without.id
    plan = make_plan(request_with([HOST], state_bytes=size))
    assert Plan.model_validate_json(plan.to_json()) == plan
    assert plan.request.model.modules[0].state_bytes == {"96B": 96, "1MiB": 2**20}[size]


def test_it_is_a_size():
    with pytest.raises(InvalidRequestError, match="state_bytes: 16 needs a unit"):
        request_with([HOST], state_bytes=16)


def test_stock_torchrec_is_not_offered_such_a_module():
    request = request_with([HOST], state_bytes="1MiB").model_copy(update={"target": "torchrec"})
    with pytest.raises(InvalidRequestError, match="state_bytes: TorchRec is not known to run"):
        make_plan(request)
