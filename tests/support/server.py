"""`shardplan serve` as a real process, on a free loopback port."""

import json
import os
import time
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from shardplan import Client
from tests.support.processes import COMMANDS, Child, as_script, wait_for


class Server:
    """A running service, as a context manager. `folder` gets the log and the default store."""

    def __init__(self, folder, *options, token=None, environment=None, start=as_script):
        self.token = token
        self.log_path = folder / f"serve-{time.monotonic_ns()}.log"
        # With no bytecode kept, each of its processes would compile the packages anew.
        dropped = ("SHARDPLAN_", "PYTHONDONTWRITEBYTECODE")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        variables = {**inherited, "SHARDPLAN_TOKEN": token or "", **(environment or {})}
        words = [COMMANDS / "shardplan", "serve", "--port", 0, *options]
        self.process = Child(self.log_path, start, words, environment=variables, folder=folder)

    def __enter__(self):
        try:
            self.url = wait_for(self._announced_url)
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
            self.http = httpx.Client(
                base_url=self.url, headers=headers, timeout=120, trust_env=False
            )
            self.http.get("/healthz").raise_for_status()
        except BaseException:
            self.process.kill()
            raise
        self.client = Client(self.url, self.token)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        with suppress(TimeoutError):
            self.process.exit_status(20)
        self.process.kill()

    def log(self):
        """The whole lines so far, each of which must be JSON."""
        return [json.loads(line) for line in self.log_path.read_text().split("\n")[:-1]]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def _announced_url(self):
        assert self.process.is_alive(), self.log_path.read_text()
        lines = self.log_path.read_text().split("\n")[:-1]
        return next((json.loads(line)["url"] for line in lines if '"url":' in line), None)
