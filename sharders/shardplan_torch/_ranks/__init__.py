"""A rank: the shards on one device, and the kernel calls that read them."""
