"""The pages for a person: the front page, and each stored plan's."""
