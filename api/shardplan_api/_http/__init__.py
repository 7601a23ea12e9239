"""The HTTP service: its routes, its pages, and the layers around them."""
