"""Times whole lookups on this machine, for the figures of a cpu device group."""

from shardplan_torch._calibrate.calibration import Calibration, cached_row_ns, usable_cores
from shardplan_torch._calibrate.disk import disk_figures

__all__ = ["Calibration", "cached_row_ns", "disk_figures", "usable_cores"]
