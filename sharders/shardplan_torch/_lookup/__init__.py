"""The `Engine` protocol, and the routed engine: batch → routing → ranks' kernels → merge."""
