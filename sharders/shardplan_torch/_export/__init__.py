"""Lookups under `torch.compile` and `torch.export`. Eager calls never come here."""
