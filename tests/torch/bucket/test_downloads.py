"""What each process downloads, and the cache of rows that are mapped."""

import gc
import os
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torchsnapshot import Snapshot

from shardplan import InvalidRequestError, WeightsError
from shardplan_torch import Publisher, load_dense, save_weights, shard
from shardplan_torch._sources.training.formats import open_state
from tests.support import bucket
from tests.support.builders import plan_for, row_wise, table_wise
from tests.support.cluster import Cluster, farm, topology
from tests.support.processes import wait_for
from tests.support.publishing import reaches

ROWS, MIB = 1 << 17, 1 << 20  # so a table takes 8 MiB
IDS = torch.arange(0, ROWS, 97)


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(ROWS, 16), nn.Linear(16, 2))


def serve(url, placement=None, **options):
    plan = plan_for(build(), {"0": placement or row_wise(0, 1)})
    load_dense(model := shard(build().to("meta"), plan, weights=url, **options), url)
    return model


def copies(tmp_path):
    return sorted((tmp_path / "cache" / "weights").glob("[0-9a-f]" * 64))


@pytest.mark.parametrize("flags", [[], ["--mmap"]])
def test_a_worker_downloads_only_its_own_rows_and_changes(url, proxy, tmp_path, flags):
    save_weights(trainer := build(), url)
    plan = plan_for(
        build(), {"0": row_wise(0, *farm(0), sizes=[ROWS * 3 // 4, ROWS // 4])}, topology(1)
    )
    with Cluster(tmp_path, build, plan) as cluster, bucket.proxy() as own:
        with mock.patch.dict(os.environ, bucket.variables(own.endpoint)):
            worker = cluster.listen(0, *flags, weights=url)
        proxy.downloaded()
        model = cluster.connect([worker], weights=url)
        assert 6 * MIB <= proxy.downloaded("/weights/") < 6.1 * MIB
        assert 2 * MIB <= own.downloaded("/weights/") < 2.1 * MIB
        trainer[0].weight.data += 1
        reaches(model, Publisher(url, trainer).publish())
        assert 2.25 * MIB <= own.downloaded("/rows/") < 2.3 * MIB
        assert torch.equal(model(IDS), trainer(IDS))
        own.fault = proxy.fault = lambda *_: None
        assert torch.equal(model(IDS), trainer(IDS))


def test_processes_that_map_the_same_rows_share_one_download(url, proxy, tmp_path):
    save_weights(build(), url)
    first = serve(url, mmap=True)
    assert proxy.downloaded("/weights/") > 8 * MIB
    second = serve(url, table_wise(1), mmap=True)
    assert proxy.downloaded("/weights/") < 0.01 * MIB
    assert len(copies(tmp_path)) == 1
    for model in (first, second):
        assert torch.equal(model(IDS), build()(IDS))


def test_a_disk_group_is_served_from_the_cache(url, proxy, tmp_path):
    save_weights(build(), url)
    group = {"name": "ssd", "compute_device": "cpu", "memory": "1GiB", "storage": "disk"}
    host = {"name": "host", "compute_device": "cpu", "memory": "1GiB"}
    plan = plan_for(build(), {"0": table_wise(("ssd", 0))}, {"device_groups": [host, group]})
    model = shard(build(), plan, weights=url)
    assert torch.equal(model(IDS), build()(IDS))
    assert len(copies(tmp_path)) == 1


@pytest.mark.parametrize("harm", [lambda x: x.write(bytes(MIB)), lambda x: x.truncate()])
def test_a_damaged_copy_is_downloaded_again(url, tmp_path, harm):
    save_weights(build(), url)
    serve(url, mmap=True)
    gc.collect()
    with copies(tmp_path)[0].open("r+b") as file:
        file.seek(MIB)
        harm(file)
    assert torch.equal(serve(url, mmap=True)(IDS), build()(IDS))


def test_a_copy_that_is_written_into_while_it_is_mapped_is_replaced(url, tmp_path):
    save_weights(build(), url)
    model, expected = serve(url, mmap=True), build()(IDS)
    with copies(tmp_path)[0].open("r+b") as file:
        file.seek(MIB)
        file.write(bytes(MIB))
    wait_for(lambda: torch.equal(model(IDS), expected))


def test_the_cache_stays_within_its_size_and_keeps_what_is_in_use(url, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPLAN_CACHE_SIZE", "20MiB")
    models = []
    for seed in range(2):
        save_weights(build(seed), url)
        models.append(serve(url, mmap=True))
    save_weights(build(2), url)
    with pytest.raises(WeightsError, match=r"may hold 20.*16.* in use.*Raise SHARDPLAN_CACHE_SIZE"):
        serve(url, mmap=True)
    del models[1]
    gc.collect()
    assert torch.equal(serve(url, mmap=True)(IDS), build(2)(IDS))
    assert torch.equal(models[0](IDS), build(0)(IDS))
    assert len(copies(tmp_path)) == 2


def test_a_size_with_no_unit_is_refused(url, monkeypatch):
    save_weights(build(), url)
    monkeypatch.setenv("SHARDPLAN_CACHE_SIZE", "20")
    with pytest.raises(InvalidRequestError, match=r"SHARDPLAN_CACHE_SIZE.*needs a unit"):
        serve(url, mmap=True)


@pytest.mark.parametrize("mmap", [False, True])
def test_damage_in_the_bucket_is_found(url, tmp_path, mmap):
    save_weights(build(), url)
    (key,), store = (
        [x for x in bucket.keys_in(url) if x.startswith("weights/")],
        bucket.store_of(url),
    )
    data = bytearray(store.get(key).bytes())
    data[5 * MIB] ^= 1
    store.put(key, bytes(data))
    with pytest.raises(WeightsError, match="fails its checksum"):
        serve(url, mmap=mmap)
    assert not copies(tmp_path)


SAVES = {
    "": lambda state, at: dcp.save(state, checkpoint_id=at, no_dist=True),
    "/": lambda state, at: Snapshot.take(str(at), {"model": build()}),
    "/a.safetensors": lambda state, at: save_file(state, at / "a.safetensors"),
    "/a.pt": lambda state, at: torch.save({"model": state}, at / "a.pt"),
    "/old.pt": lambda state, at: torch.save(
        state, at / "old.pt", _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize(
    "name", SAVES, ids=["dcp", "torchsnapshot", "safetensors", "zip", "pickles"]
)
@pytest.mark.filterwarnings("ignore")
def test_a_training_checkpoint_is_read_from_a_bucket(url, proxy, tmp_path, name):
    (tmp_path / "trained").mkdir()
    SAVES[name](build().state_dict(), tmp_path / "trained")
    model = serve(bucket.upload(tmp_path / "trained", url) + name)
    assert torch.equal(model(IDS), build()(IDS))
    assert proxy.downloaded() < 8.1 * MIB


def test_a_training_checkpoint_that_is_replaced_while_it_is_read_is_an_error(url, tmp_path):
    for seed in range(2):
        torch.save(build(seed).state_dict(), tmp_path / f"{seed}.pt")
    bucket.store_of(url).put("a.pt", tmp_path / "0.pt")
    state = open_state(f"{url}/a.pt")
    bucket.store_of(url).put("a.pt", tmp_path / "1.pt")
    with pytest.raises(WeightsError, match="changed while it was being read"):
        state.tensors["0.weight"].read(0, 5)


def test_a_reader_that_may_not_write_downloads_only_the_changes_of_its_tables(url, proxy):
    save_weights(both := nn.Sequential(build()[0], nn.Embedding(ROWS, 16)), url)
    both[1].weight.data += 1
    Publisher(url, both).publish()
    proxy.downloaded()
    proxy.fault = lambda x, send: send() if x.command in ("GET", "HEAD") else (403, [], b"")
    shard(build(), plan_for(build(), {"0": table_wise(0)}), weights=url)
    assert proxy.downloaded("/rows/") == 0
