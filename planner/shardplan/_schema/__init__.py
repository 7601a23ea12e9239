"""What a request and a plan are made of, as frozen values that check themselves."""

from shardplan._documents.messages import format_bytes
from shardplan._schema.constraints import Rule
from shardplan._schema.diff import PlanDiff, diff, memory_bytes
from shardplan._schema.display import picture_of
from shardplan._schema.enums import DataType, OutputType, ShardingType
from shardplan._schema.field_types import MIXED_TYPES
from shardplan._schema.fleet import Alternative, CurvePoint, Fleet, Pool
from shardplan._schema.fleet_request import (
    DISK,
    GPU,
    HOST,
    MOST_WORKER_RANKS,
    WORKERS,
    FleetRequest,
    Machine,
)
from shardplan._schema.globs import most_specific
from shardplan._schema.hardware import Hardware, Link, presets
from shardplan._schema.model import Model, Module, Table, find_table
from shardplan._schema.moved_bytes import Holding
from shardplan._schema.placement import (
    Located,
    Shard,
    ShardGroup,
    TablePlacement,
    by_table,
    parse_groups,
)
from shardplan._schema.plan import (
    Layout,
    Output,
    Plan,
    Preferences,
    RankLoad,
    Replan,
    SkippedPreference,
)
from shardplan._schema.request import Request, open_part, read_part
from shardplan._schema.sealed import id_of, is_fleet
from shardplan._schema.storage import (
    BITS,
    LEAST_SAVED_BYTES,
    MAX_COUNT,
    MOST_LAUNCHERS,
    OUTPUT_BYTES,
    OVERHEAD_COLUMNS,
    PAGE_BYTES,
    PROCESS_BYTES,
    ROW_ALIGNMENT,
    SHARD_ALIGNMENT,
    WORK_PER_THREAD,
    column_step,
    cuda_kernels,
    kernel_call,
    max_columns,
    row_bytes,
    scale_bias_bytes,
    shard_bytes,
    width_fault,
)
from shardplan._schema.topology import DeviceGroup, RankId, Topology
from shardplan._schema.without_defaults import concise, concise_topology

__all__ = [
    "BITS",
    "DISK",
    "GPU",
    "HOST",
    "LEAST_SAVED_BYTES",
    "MAX_COUNT",
    "MIXED_TYPES",
    "MOST_LAUNCHERS",
    "MOST_WORKER_RANKS",
    "OUTPUT_BYTES",
    "OVERHEAD_COLUMNS",
    "PAGE_BYTES",
    "PROCESS_BYTES",
    "ROW_ALIGNMENT",
    "SHARD_ALIGNMENT",
    "WORKERS",
    "WORK_PER_THREAD",
    "Alternative",
    "CurvePoint",
    "DataType",
    "DeviceGroup",
    "Fleet",
    "FleetRequest",
    "Hardware",
    "Holding",
    "Layout",
    "Link",
    "Located",
    "Machine",
    "Model",
    "Module",
    "Output",
    "OutputType",
    "Plan",
    "PlanDiff",
    "Pool",
    "Preferences",
    "RankId",
    "RankLoad",
    "Replan",
    "Request",
    "Rule",
    "Shard",
    "ShardGroup",
    "ShardingType",
    "SkippedPreference",
    "Table",
    "TablePlacement",
    "Topology",
    "by_table",
    "column_step",
    "concise",
    "concise_topology",
    "cuda_kernels",
    "diff",
    "find_table",
    "format_bytes",
    "id_of",
    "is_fleet",
    "kernel_call",
    "max_columns",
    "memory_bytes",
    "most_specific",
    "open_part",
    "parse_groups",
    "picture_of",
    "presets",
    "read_part",
    "row_bytes",
    "scale_bias_bytes",
    "shard_bytes",
    "width_fault",
]
