"""The sharded `nn.Module`s, and the custom op that compiled code calls."""
