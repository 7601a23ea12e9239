"""Our own folder: a log of versions, and the weights files that it names."""
