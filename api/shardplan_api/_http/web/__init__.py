"""The web pages: the front page, and the page of each stored plan."""
