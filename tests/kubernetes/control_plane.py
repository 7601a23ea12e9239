"""A real etcd, API server, controller manager and scheduler on loopback. No kubelet runs a pod."""

import json
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack

from tests.support.processes import wait_for

_SERVER = "https://127.0.0.1:6443"
# The others would find that the nodes are not there.
_CONTROLLERS = "deployment,replicaset,disruption,job,serviceaccount,garbagecollector,endpointslice"


class ControlPlane(ExitStack):
    """As a context manager, it runs with its files in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def start(self):
        assert socket.if_nameindex() == [(1, "lo")], "run this through `make test-kubernetes`"
        token = secrets.token_hex()
        (self.folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        self.run("openssl", "genrsa", "-out", "accounts.key", "2048")
        self._serve("etcd", "--listen-peer-urls=http://127.0.0.1:2380")
        self._serve(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--cert-dir=.", "--token-auth-file=tokens"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16"),
            *("--service-account-key-file=accounts.key", f"--service-account-issuer={_SERVER}"),
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_for((self.folder / "apiserver.key").exists)
        for setting in (
            ("set-cluster", "own", f"--server={_SERVER}", "--certificate-authority=apiserver.crt"),
            ("set-credentials", "admin", f"--token={token}"),
            ("set-context", "own", "--cluster=own", "--user=admin"),
            ("use-context", "own"),
        ):
            self.run("kubectl", "config", *setting)
        wait_for(lambda: not self.attempt("kubectl", "get", "--raw=/readyz").returncode, 180)
        options = "--kubeconfig=config", "--leader-elect=false", "--secure-port=0"
        self._serve("kube-controller-manager", *options, f"--controllers={_CONTROLLERS}")
        self._serve("kube-scheduler", *options)

    def attempt(self, *command, given=None):
        options = {"cwd": self.folder, "env": self.environment, "capture_output": True}
        return subprocess.run(command, input=given, text=True, timeout=120, **options)

    def run(self, *command, given=None):
        done = self.attempt(*command, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _serve(self, *command):
        with (self.folder / f"{command[0]}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)


class Namespace:
    """A new one, which refuses any pod that breaks the restricted Pod Security Standard."""

    def __init__(self, plane):
        self.plane, self.name = plane, f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{x}": "restricted" for x in ("enforce", "warn")}
        self.create({"kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})
        wait_for(lambda: self.list("serviceaccounts"))

    def attempt(self, *arguments, given=None):
        return self.plane.attempt("kubectl", "-n", self.name, *arguments, given=given)

    def kubectl(self, *arguments, given=None):
        return self.plane.run("kubectl", "-n", self.name, *arguments, given=given)

    def create(self, described):
        self.kubectl("create", "-f-", given=json.dumps({"apiVersion": "v1"} | described))

    def apply(self, text, *options):
        """What the API server objects to or warns of. That is empty if all is well."""
        strict = "--validate=strict", "--warnings-as-errors"
        done = self.attempt("apply", *strict, *options, "-f-", given=text)
        assert done.returncode == 0 or done.stderr
        return done.stderr

    def list(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-ojson"))["items"]

    def pods(self, count):
        """Waits until there are so many."""
        return wait_for(lambda: len(found := self.list("pods")) == count and found)

    def mark_ready(self, pods):
        """As their kubelets would have, long ago."""
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        for number, pod in enumerate(pods, 1):
            status = {"phase": "Running", "conditions": [ready], "podIP": f"10.1.0.{number}"}
            patch = "--subresource=status", f"--patch={json.dumps({'status': status})}"
            self.kubectl("patch", "pod", pod["metadata"]["name"], *patch)

    def evict(self, pod):
        """As `kubectl drain` does. It gives the refusal, if there is one."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
        return self.attempt("create", f"--raw={path}", "-f-", given=json.dumps(eviction)).stderr
