"""Ranks in other processes: the launcher's side and the worker's, over gloo.

Either side may listen, and the other dials. On that socket they agree on a rank and its weights
(`handshake`), and set up a process group of their own (`link`), so that one process's fault never
touches another. `launcher.calls` sends requests (`wire`), and `worker.server` answers them.
"""
