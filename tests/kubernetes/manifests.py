"""Fleets of each kind, and their manifests as `shardplan manifests` prints them."""

import io
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
import yaml

from shardplan import FleetRequest, size_fleet
from shardplan_api._cli import main
from tests.support import CONFIGS
from tests.support.fleets import short_runs

# A table of 6 GiB fits the first kind of machine twice, and the others only in part.
_MACHINES = {
    "memory": {"memory": "16GiB"},
    "workers": {"memory": "6GiB"},
    "disk": {"memory": "6GiB", "disk": "100GiB"},
    "gpu": {"memory": "6GiB", "gpus": {"count": 2, "memory": "16GiB"}},
}
SHAPES = list(_MACHINES)
IMAGES = {"launcher_image": "shardplan-example-launcher", "worker_image": "shardplan-worker"}
#: What a shell, Kubernetes or a YAML parser would take for something other than text.
ODD_NAMES = ["y", "1e3", "0o7", "null", "a: b #c", "x\n---\nkind: Secret", "$(HOME) `id`", "é😀"]


def sized(model, spare=1, **machine):
    """For light traffic, on one kind of machine."""
    traffic = {"requests_per_s": 1, "p99_ms": 1000, "dense_ms": 1}
    machines = [{"name": "m", "price": 1, "cores": 1} | machine]
    asked = FleetRequest(model=model, batch_size=4, traffic=traffic, spare=spare, machines=machines)
    with short_runs():
        return size_fleet(asked)


def _model(names, rows):
    tables = [{"name": name, "num_embeddings": rows, "embedding_dim": 124} for name in names]
    return {"modules": [{"path": "sparse", "kind": "embedding_bag", "tables": tables}]}


@cache
def fleet_of(shape, spare=1, machine="m", table="users"):
    fleet = sized(_model([table], 6 << 23), spare, name=machine, **_MACHINES[shape])
    assert fleet.shape == shape
    return fleet


def largest_fleet():
    """That of the public model with the most tables."""
    request = yaml.load((CONFIGS / "models/nvidia_colossal.yaml").read_text(), yaml.CSafeLoader)
    return sized(request["model"], memory="1TiB")


@cache
def wordy_fleet():
    """Its tables' names do not compress, so its plan takes more than one ConfigMap."""
    rng = Random(0)
    names = ["".join(map(chr, rng.choices(range(0x4E00, 0x9FFF), k=200))) for _ in range(200)]
    return sized(_model(names, 10), memory="1GiB")


def flags(**options):
    options = {"weights": "models/ranker", **IMAGES, **options}
    return [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v is not None]


def text_of(fleet, **options):
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        fleet.save(path := Path(folder, "fleet.json"))
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["manifests", str(path), *flags(**options)])
    return printed.getvalue()


class Manifests:
    """The objects of a YAML text."""

    def __init__(self, text):
        self.objects = list(yaml.load_all(text, yaml.CSafeLoader))

    def of(self, kind, role=None):
        found = [each for each in self.objects if each["kind"] == kind]
        return [each for each in found if role in (None, role_of(each))]

    def named(self, kind, name):
        (found,) = (each for each in self.of(kind) if each["metadata"]["name"] == name)
        return found

    def templates(self, role=None):
        """One pod of each Deployment and CronJob."""
        jobs = [each["spec"]["jobTemplate"] for each in self.of("CronJob", role)]
        return [each["spec"]["template"] for each in self.of("Deployment", role) + jobs]

    def container(self, role):
        return self.templates(role)[0]["spec"]["containers"][0]


def manifests_of(fleet, **options):
    return Manifests(text_of(fleet, **options))


def role_of(described):
    return described["metadata"]["labels"].get("app.kubernetes.io/component")


def selects(labels, described):
    return labels.items() <= described["metadata"]["labels"].items()


def names_of(objects):
    return {(each["kind"], each["metadata"]["name"]) for each in objects}
