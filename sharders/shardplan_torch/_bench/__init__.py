"""Runs a plan with no model code, and times it: `shardplan bench`, and the calibration's probes."""
