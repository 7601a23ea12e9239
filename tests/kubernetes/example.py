"""examples/model_server.py as a fleet, and the answers that it must give."""

import runpy
from contextlib import ExitStack

import torch

from shardplan._schema import PROCESS_BYTES
from shardplan_torch import Publisher, describe, save_weights
from tests.kubernetes.manifests import manifests_of, selects, sized
from tests.kubernetes.pods import HTTP
from tests.support import ROOT, bucket

# Kubernetes would expand the first part of this name, and a shell the second.
FOLDER = "$(HOME) `id`"
USERS, ITEMS = range(0, 200_000, 9_999), [0, 3, 19_999]


class ExampleFleet(ExitStack):
    """One pod of each Deployment, started by `pod_type`. `model` is the unsharded one.

    From a claim it has two worker ranks. From a bucket it has none, and rows on disk.
    """

    def __init__(self, folder, pod_type, in_bucket=False):
        super().__init__()
        self.folder, self.pod_type, self.pods = folder, pod_type, []
        self.model = runpy.run_path(ROOT / "examples" / "model_server.py")["Ranker"]("cpu")
        generator = torch.Generator().manual_seed(0)
        for weight in self.model.requires_grad_(False).parameters():
            weight.normal_(generator=generator)
        # Each process has room for 10 of the tables' 27 MiB.
        machine = {"memory": f"{PROCESS_BYTES + (20 << 20)}B"}
        if in_bucket:
            self.weights, self.given = bucket.new_url(), {"keys": bucket.variables(bucket.ENDPOINT)}
            options, machine["disk"] = {"weights": self.weights, "secret": "keys"}, "1GiB"
        else:
            (claim := folder / "claim").mkdir()
            self.weights, self.given = claim / FOLDER, {"models": claim}
            options = {"weights": f"models/{FOLDER}"}
        save_weights(self.model, self.weights, data_type="FP32")
        self.sized = sized(describe(self.model, data_type="FP32"), **machine)
        self.manifests = manifests_of(self.sized, **options)

    def start(self):
        self.workers = [self.run(template) for template in self.manifests.templates("worker")]
        (self.launcher,) = [self.run(template) for template in self.manifests.templates("launcher")]
        for pod in self.pods:
            pod.wait_for_start()

    def run(self, template):
        pod = self.pod_type(template, self.manifests, self.folder, self.given, self.pods)
        self.pods.append(self.enter_context(pod))
        return pod

    def url(self):
        """Where the launchers' Service leads."""
        (service,) = self.manifests.of("Service", "launcher")
        (pod,) = (pod for pod in self.pods if selects(service["spec"]["selector"], pod.template))
        return pod.url(service["spec"]["ports"][0]["targetPort"])

    def check_answers(self):
        for user in USERS:
            reply = HTTP.post(f"{self.url()}/score", json={"user": user, "items": ITEMS})
            scores = torch.tensor(reply.raise_for_status().json()["scores"])
            torch.testing.assert_close(scores, self.model(user, ITEMS), rtol=1e-4, atol=1e-4)

    def publish_row(self):
        """Changes a row in the folder and in `model`, and gives the version."""
        rows = self.model.tables.embedding_bags["user"].weight
        rows[USERS[-1]] += 1
        return Publisher(self.weights).publish({"user": ([USERS[-1]], rows[[USERS[-1]]])})

    def compact(self):
        """What the compaction job prints."""
        (template,) = self.manifests.templates("compaction")
        job = self.run(template)
        self.pods.remove(job)
        assert job.process.exit_status(240) == 0, job.log.read_text()
        return job.log.read_text()
