"""Hot rows first: the order in which a checkpoint stores a table's rows."""
