"""The figures that price one rank, and the presets that ship with the package."""

import json
from functools import cache
from importlib import resources
from typing import Annotated, Any

from pydantic import Field

from shardplan._documents.document import Value
from shardplan._documents.fields import real
from shardplan._schema.enums import Name, Size

Duration = Annotated[float, real(0, 10**9)]
Rate = Annotated[float, real(1e-6, 10**9), Field(description="Gigabytes (10^9 bytes) a second.")]

DEFAULT_PRESET = {"cuda": "a100", "cpu": "cpu"}


class Link(Value):
    latency_us: Duration = Field(description="One way, for one transfer.")
    gb_per_s: Rate


class Hardware(Value):
    preset: Name = Field(description="The preset that gave the figures that were left out.")
    launch_us: Duration = Field(description="One kernel call.")
    feature_us: Duration = Field(description="Each feature of each pooled shard in a call.")
    bag_ns: Duration = Field(description="Each bag, even an empty one, or row of a sequence.")
    id_ns: Duration = Field(description="Each id.")
    element_ns: Duration = Field(description="Decoding and adding one element of a row.")
    unpack_ns: Duration = Field(description="Added for each element of an INT4 or INT2 row.")
    cache_bytes: Size = Field(description="Rows are quickest while one rank's fit in this much.")
    cache_reach: Annotated[float, real(1, 10**6)] = Field(
        description="Outer caches and the TLB still help up to this many times `cache_bytes`."
    )
    miss_ns: Duration = Field(description="Added for each row that is not in the cache.")
    read_gb_per_s: Rate = Field(description="Reading a row that is not in the cache.")
    write_gb_per_s: Rate = Field(description="Writing the kernel's output.")
    route_ns: Duration = Field(description="As output device: its host's time to route one id.")
    piece_us: Duration = Field(description="As output device: each shard's piece of an output.")
    copy_us: Duration = Field(description="As output device: added for each data-parallel copy.")
    merge_gb_per_s: Rate = Field(description="As output device: copying or adding a piece.")
    peer_link: Link = Field(description="To a device of the same kind in the same host.")
    host_link: Link = Field(description="Between a GPU and its host's memory.")
    network_link: Link = Field(description="To another host.")


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Each preset's figures. `hardware.json` keeps a source beside every one."""
    data = json.loads(resources.files("shardplan").joinpath("hardware.json").read_text())
    return {
        name: {"preset": name, **{field: entry["value"] for field, entry in figures.items()}}
        for name, figures in data.items()
    }
