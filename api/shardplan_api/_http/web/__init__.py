"""The web pages: the editor, the list of plans, and the pages of plans, diffs and fleets."""
