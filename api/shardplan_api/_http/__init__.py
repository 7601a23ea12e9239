"""The HTTP service: its routes, its pages, and the middleware around them."""
