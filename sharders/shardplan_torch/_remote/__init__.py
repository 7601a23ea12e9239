"""Ranks in other processes: the launcher's side and the worker's, over gRPC with mutual TLS.

A worker has a `listener`, to which each launcher opens a `connection`. On that, the launcher keeps
one stream, in which the two tell each other their versions, and makes a call for each lookup.
`wire` has the messages. At a rendezvous the launcher listens too, to be told workers' addresses.
"""
