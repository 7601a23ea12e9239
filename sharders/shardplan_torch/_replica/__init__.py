"""The shards of one process, kept at a version. The launcher and the worker both use it."""
