"""A stand-in for the kubelet: it gives a pod its volumes and variables, runs it, and probes it."""

import json
import os
import re
import socket
from base64 import b64decode
from pathlib import Path
from tempfile import mkdtemp

import httpx

from tests.kubernetes.manifests import selects
from tests.support import ROOT
from tests.support.processes import COMMANDS, Child, as_program, as_script, wait_for

# With no proxy, and a connection for each request, as a probe has.
HTTP = httpx.Client(trust_env=False, headers={"connection": "close"}, timeout=60)


def expanded(text, variables):
    """As Kubernetes reads an argument or a variable."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda x: variables.get(x[1], x[0]) if x[1] else "$", text)


class Pod:
    """One pod of a template. `given` has each claim's folder and each Secret's data. `others`
    are the pods that its Services may lead to. A subclass says how a container is started."""

    address = "127.0.0.1"

    def __init__(self, template, manifests, parent, given, others=()):
        self.template, self.spec, self.given = template, template["spec"], given
        (self.container,) = self.spec["containers"]
        self.folder = Path(mkdtemp(prefix="pod-", dir=parent))
        self.log = self.folder / "log"
        numbers = (port["containerPort"] for port in self.container.get("ports", ()))
        #: For each of its ports: where that is reached.
        self.ports = {number: number for number in numbers}
        self.volumes = {x["name"]: self._volume(x, manifests) for x in self.spec["volumes"]}
        #: For each Service: the pods behind it.
        self.behind = {
            x["metadata"]["name"]: [p for p in others if selects(x["spec"]["selector"], p.template)]
            for x in manifests.of("Service")
        }

    def __enter__(self):
        self.initialize()
        self.process = self.start(self.container)
        return self

    def __exit__(self, *_):
        self.process.kill()

    def initialize(self):
        for container in self.spec.get("initContainers", ()):
            assert self.start(container).exit_status(60) == 0, self.log.read_text()

    def start(self, container):
        variables = {}
        for source in container.get("envFrom", ()):
            variables |= self.given[source["secretRef"]["name"]]
        for each in container.get("env", ()):
            if "valueFrom" in each:
                assert each["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
            variables[each["name"]] = expanded(each.get("value", self.address), variables)
        words = container.get("command") or self.entrypoint(container)
        words = [expanded(word, variables) for word in words + container.get("args", [])]
        mounts = {x["mountPath"]: self.volumes[x["name"]] for x in container["volumeMounts"]}
        return self.run(container, words, variables, mounts)

    def url(self, port_name):
        (port,) = (x["containerPort"] for x in self.container["ports"] if x["name"] == port_name)
        return f"http://{self.address}:{self.ports[port]}"

    def passes(self, kind):
        """Whether its `startup`, `readiness` or `liveness` probe does, once."""
        assert self.process.is_alive(), self.log.read_text()
        probe = self.container[f"{kind}Probe"]
        url = self.url(probe["httpGet"]["port"]) + probe["httpGet"]["path"]
        try:
            return HTTP.get(url, timeout=probe["timeoutSeconds"]).is_success
        except httpx.TransportError:
            return False

    def wait_for_start(self):
        wait_for(lambda: self.passes("startup"), 240)

    def _volume(self, volume, manifests):
        if claim := volume.get("persistentVolumeClaim"):
            return self.given[claim["claimName"]]
        (folder := self.folder / volume["name"]).mkdir()
        if "emptyDir" in volume:
            folder.chmod(0o777)
            return folder
        for source in volume["projected"]["sources"]:
            data = manifests.named("ConfigMap", source["configMap"]["name"])["binaryData"]
            for name, content in data.items():
                (folder / name).write_bytes(b64decode(content))
        return folder


class LocalPod(Pod):
    """Runs on this host, so its mounts, ports and Services are replaced by folders and addresses
    here. Of this process's environment it gets nothing."""

    def __enter__(self):
        # Bound and not listening, each keeps its port from everyone but the pod.
        self._reservations = []
        for port in self.ports:
            self._reservations.append(reservation := socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((self.address, 0))
            self.ports[port] = reservation.getsockname()[1]
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        for reservation in self._reservations:
            reservation.close()

    def entrypoint(self, _):
        stage = (ROOT / "Dockerfile").read_text().partition(" AS example-launcher\n")[2]
        words = json.loads(re.search("^ENTRYPOINT (.*)", stage, re.MULTILINE)[1])
        return [*words, "--port=8000"]

    def run(self, container, words, variables, mounts):
        def here(text):
            name, _, port = text.partition(":")
            if port and name in self.behind:
                return ",".join(f"{x.address}:{x.ports[int(port)]}" for x in self.behind[name])
            text = re.sub(r"(?<=[:=])\d+$", lambda x: str(self.ports.get(int(x[0]), x[0])), text)
            return re.sub(r"(?<![^=])/\w+", lambda x: str(mounts.get(x[0], x[0])), text)

        path = os.pathsep.join([str(COMMANDS), os.defpath])
        environment = {"PATH": path} | {name: here(value) for name, value in variables.items()}
        environment.pop("NUMBA_CACHE_DIR", None)  # each pod would compile the kernels anew
        start = as_script if words[0] == "shardplan" else as_program
        words = list(map(here, words))
        return Child(self.log, start, words, environment=environment, folder=ROOT / "examples")
