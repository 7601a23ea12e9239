"""The functions that take a model: sharding and saving it, and what keeps it at a version."""
