"""Table weights on their way into shards: from modules, or through a checkpoint."""
