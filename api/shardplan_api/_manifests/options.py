"""The options of `shardplan manifests`, checked by the rules of Kubernetes' own names."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from shardplan import InvalidRequestError
from shardplan._documents.messages import shown

CLAIM_MOUNT = "/weights"


class NameRule(NamedTuple):
    """What one kind of name may be."""

    pattern: str
    longest: int
    in_words: str

    def allows(self, text: str) -> bool:
        return len(text) <= self.longest and bool(re.fullmatch(self.pattern, text, re.ASCII))

    def check(self, option: str, text: str | None) -> None:
        if text is not None and not self.allows(text):
            raise InvalidRequestError.at(option, f"must be {self.in_words}, not {shown(text)}")


_WORD = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN = rf"{_WORD}(\.{_WORD})*"
_LABEL = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_ENDS = "with a letter or digit at each end"

# It leaves room for `-REVISION-worker-1023` within the 63 characters of a label.
_FLEET = NameRule(
    f"(?=[a-z]){_WORD}",
    40,
    "at most 40 lower-case letters, digits and '-', from a letter to a letter or digit",
)
_NAMESPACE = NameRule(_WORD, 63, f"at most 63 lower-case letters, digits and '-', {_ENDS}")
_OBJECT = NameRule(_DOMAIN, 253, f"at most 253 lower-case letters, digits, '-' and '.', {_ENDS}")
_IMAGE = NameRule(r"[A-Za-z0-9\[][-\w.:/@\[\]]*", 512, "an image, such as team/ranker:1.4")
_LABEL_KEY = NameRule(
    rf"((?=[^/]{{1,253}}/){_DOMAIN}/)?{_LABEL}",
    317,
    "a label's key, such as node.kubernetes.io/instance-type",
)
LABEL_VALUE = NameRule(_LABEL, 63, f"at most 63 letters, digits, '-', '_' and '.', {_ENDS}")


class PodFolder(NamedTuple):
    """The folder of checkpoints as a pod names it, and the claim that has it, if no bucket does."""

    path: str
    claim: str | None = None


@dataclass(frozen=True, kw_only=True)
class ManifestOptions:
    """What a fleet's file does not say about its cluster."""

    folder: PodFolder
    launcher_image: str
    worker_image: str | None
    name: str
    namespace: str | None
    secret: str | None
    service_account: str | None
    node_label: str | None
    keep: int

    def __post_init__(self) -> None:
        _IMAGE.check("--launcher-image", self.launcher_image)
        _IMAGE.check("--worker-image", self.worker_image)
        _FLEET.check("--name", self.name)
        _NAMESPACE.check("--namespace", self.namespace)
        _OBJECT.check("--secret", self.secret)
        _OBJECT.check("--service-account", self.service_account)
        _LABEL_KEY.check("--node-label", self.node_label)


def parse_folder(text: str) -> PodFolder:
    """From a bucket's URL, CLAIM or CLAIM/FOLDER. No message repeats a URL: it may have a key."""
    first, _, rest = text.partition("/")
    steps = [step for step in rest.split("/") if step]
    if ":" in first:
        bucket = steps[0] if steps and rest.startswith("/") else ""
        if first not in ("s3:", "gs:", "az:") or not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise InvalidRequestError.at(
                "--weights",
                "as a URL is s3://, gs:// or az://, and then BUCKET/FOLDER. Credentials and the "
                "endpoint come from the variables in --secret",
            )
        folder = PodFolder(f"{first}//{'/'.join(steps)}")
    elif _OBJECT.allows(first):
        folder = PodFolder("/".join([CLAIM_MOUNT, *steps]), first)
    else:
        raise InvalidRequestError.at(
            "--weights",
            f"must be a bucket's URL, or a PersistentVolumeClaim as CLAIM or CLAIM/FOLDER, not "
            f"{shown(text)}. Pods cannot see this machine's folders",
        )
    if {".", ".."} & set(steps) or not rest.isprintable():
        raise InvalidRequestError.at("--weights", "has a '.', a '..' or a control character")
    return folder
