"""The sharded `nn.Module`s, their rows, and the custom op that compiled code calls."""
