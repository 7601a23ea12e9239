"""Training checkpoints: what a trainer saved, read a few rows at a time and with no code run."""
