"""`shardplan serve` as a real process, on a free loopback port."""

import json
import os
import subprocess
import sys
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from shardplan import Client


def wait_for(condition, seconds=90):
    """The first true value of `condition()`. The time is a guard against hangs, not a measure."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.02)
    return value


class Server:
    """A running service, as a context manager. `folder` gets the log and the default store."""

    def __init__(self, folder, *options, token=None, environment=None):
        self.token = token
        self.log_path = folder / f"serve-{time.monotonic_ns()}.log"
        # With no bytecode kept, each of its processes would compile the packages anew.
        dropped = ("SHARDPLAN_", "PYTHONDONTWRITEBYTECODE")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        command = [sys.executable, "-m", "shardplan_api", "serve", "--port", "0"]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, options)],
                cwd=folder,
                env={**inherited, "SHARDPLAN_TOKEN": token or "", **(environment or {})},
                stdout=log,
                stderr=log,
            )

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
            self.process.wait()
            raise
        self.client = Client(self.url, self.token)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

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
        assert self.process.poll() is None, self.log_path.read_text()
        lines = self.log_path.read_text().split("\n")[:-1]
        return next((json.loads(line)["url"] for line in lines if '"url":' in line), None)
