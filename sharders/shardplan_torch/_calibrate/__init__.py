"""Times whole lookups on this machine, for the figures of a cpu device group."""

from shardplan_torch._calibrate.calibration import Calibration, cached_row_ns, usable_cores

__all__ = ["Calibration", "cached_row_ns", "usable_cores"]
