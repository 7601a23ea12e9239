"""A model while it serves: what it has loaded, following its folder, switching, and watching."""
