"""The engine: batch → routing → ranks' kernels → merge."""
