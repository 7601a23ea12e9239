"""A test server's own worker processes. Suspending one makes a search last as long as we like."""

import psutil

from tests.support.processes import wait_for


def searchers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if child.cmdline()[-1:] == ["search"]]


def suspend_searcher(server):
    (searcher,) = searchers(server)
    searcher.suspend()
    return searcher


def wait_for_searches(server, **counts):
    for state, count in counts.items():
        wait_for(
            lambda s=state, c=count: server.metric("shardplan_jobs", task="search", state=s) == c
        )


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
