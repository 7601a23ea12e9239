"""Steps: what a module does to a batch in front of its lookup, such as mapping raw ids to rows."""
