"""Ranks in other processes: the launcher's side and the worker's, over gloo.

The launcher hosts a store at the rendezvous, where a monitor for each rank finds its worker
(`handshake`). The two then share a process group of their own (`link`), so that one worker's fault
never touches another. `launcher.calls` sends requests (`wire`), and `worker.server` answers them.
"""
