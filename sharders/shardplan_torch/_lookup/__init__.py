"""Runs a plan. A lookup flows one way: batch → routing → ranks' kernels → merge."""
