"""A running trainer as a source of weights, which may be sharded over its ranks."""
