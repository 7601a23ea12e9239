"""Run a plan: sharded quantized embedding collections on FBGEMM."""

# ruff: noqa: E402
from shardplan_torch._startup import load_runtime

# Before anything below imports FBGEMM: the order of loading decides its kernels' speed.
load_runtime()

from shardplan_torch._export.compiled import save_compiled
from shardplan_torch._export.load import load_exported
from shardplan_torch._precision.choose import choose_data_types
from shardplan_torch._publishing.publisher import Publisher, publish_rows
from shardplan_torch._serving.calls import one_version
from shardplan_torch._serving.describe import describe
from shardplan_torch._serving.load_dense import load_dense
from shardplan_torch._serving.reload import reload
from shardplan_torch._serving.save_weights import save_weights
from shardplan_torch._serving.shard import shard
from shardplan_torch._serving.update_rows import update_rows
from shardplan_torch._serving.watching import counters, metrics
from shardplan_torch._serving.workers import workers
from shardplan_torch._spmd.mark_sharding import mark_sharding
from shardplan_torch._spmd.mesh import Mesh
from shardplan_torch._spmd.sharded import Sharded
from shardplan_torch._torchrec.plans import from_torchrec, to_torchrec

__all__ = [
    "Mesh",
    "Publisher",
    "Sharded",
    "choose_data_types",
    "counters",
    "describe",
    "from_torchrec",
    "load_dense",
    "load_exported",
    "mark_sharding",
    "metrics",
    "one_version",
    "publish_rows",
    "reload",
    "save_compiled",
    "save_weights",
    "shard",
    "to_torchrec",
    "update_rows",
    "workers",
]
