"""The launcher's side of remote ranks."""
