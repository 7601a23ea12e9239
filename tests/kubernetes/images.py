"""Runs a container in an image that buildah has built: as its user, with a read-only root."""

import json
import shlex
import subprocess
from functools import cache
from itertools import count

from tests.kubernetes.pods import Pod
from tests.support.processes import Child, as_program

_ADDRESSES = (f"127.0.1.{number}" for number in count(1))


def _buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


@cache
def config_of(image):
    return json.loads(_buildah("inspect", "--type=image", image))["Docker"]["config"]


@cache
def _root_of(image):
    return _buildah("mount", _buildah("from", "--pull-never", image))


def remove_containers():
    _buildah("rm", "--all")
    _root_of.cache_clear()


def in_image(image, words, mounts, variables=None, user=None):
    """The arguments of `Popen`. Each program replaces the one before, so signals reach `words`."""
    root, config = _root_of(image), config_of(image)
    user = user or config["User"]
    steps = [["mkdir", "-p", root + path] for path, source in mounts.items() if source.is_dir()]
    steps += [["touch", root + path] for path, source in mounts.items() if source.is_file()]
    steps += [["mount", "--bind", "-o", "ro", root, root]]
    steps += [["mount", "--rbind", path, root + path] for path in ("/dev", "/proc", "/sys")]
    for path, source in mounts.items():
        steps += [["chown", "-R", user, source], ["mount", "--bind", source, root + path]]
    settings = config["Env"] + [f"{name}={value}" for name, value in (variables or {}).items()]
    inside = ["env", "-i", f"--chdir={config['WorkingDir'] or '/'}", *settings, *words]
    steps += [["exec", "setpriv", "--no-new-privs", "chroot", f"--userspec={user}", root, *inside]]
    script = "\n".join(shlex.join(map(str, step)) for step in steps)
    return {"args": ["unshare", "--mount", "sh", "-ec", script]}


class ImagePod(Pod):
    """Runs with its own paths and ports, at an address of its own. A Service's name stands for
    the addresses of its pods, as a headless one's does."""

    def __enter__(self):
        self.address = next(_ADDRESSES)
        return super().__enter__()

    def entrypoint(self, container):
        return config_of(container["image"])["Entrypoint"]

    def run(self, container, words, variables, mounts):
        lines = [f"{pod.address} {name}\n" for name, pods in self.behind.items() for pod in pods]
        (hosts := self.folder / "hosts").write_text("".join(lines))
        user = "{runAsUser}:{runAsGroup}".format(**self.spec["securityContext"])
        mounts = mounts | {"/etc/hosts": hosts}
        command = in_image(container["image"], words, mounts, variables, user)
        return Child(self.log, as_program, command["args"])
