"""Loading a saved `torch.export` program. The op that it calls is in `_modules`."""
