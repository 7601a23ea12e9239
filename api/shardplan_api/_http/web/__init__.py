"""The web pages: the editor, the list of plans, each plan's page, and their differences."""
