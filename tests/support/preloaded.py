"""What the parent of all forked workers and launchers loads, so that each of them starts sooner."""

import encodings.idna  # noqa: F401
import gc

import shardplan_api._cli  # noqa: F401
import shardplan_torch._remote.worker.grpc_log
import shardplan_torch._remote.worker.run  # noqa: F401
import tests.support.publishing  # noqa: F401
from shardplan._schema import DataType
from shardplan_torch._fused.batch_loops import compiled_check
from shardplan_torch._fused.copy_loop import compiled_copy
from shardplan_torch._fused.lookup_loops import lookup_loop

# isort: split
# gRPC imports these only when they are used.
import grpc._channel
import grpc._server  # noqa: F401

for data_type in (DataType.FP32, DataType.INT8):
    lookup_loop(data_type, True, False, False, False)
compiled_check()
compiled_copy()
# A collection in a fork would copy every page that has an object on it.
gc.freeze()
