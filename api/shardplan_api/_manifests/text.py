"""The manifests as YAML that Kubernetes' parser reads as PyYAML does."""

import re

import yaml

from shardplan_api._manifests.objects import objects_of
from shardplan_api._manifests.revision import FLEET, REVISION, ROLE, Revision

# Go's parser takes `y`, `1e3` and `0o7` for a truth value and numbers, which PyYAML does not quote.
_PLAIN = re.compile(r"([A-Za-z/]|--)[-\w./:=]+", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None if _PLAIN.fullmatch(text) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def manifests_text(revision: Revision) -> str:
    """Only ASCII. It starts with the commands that retire earlier revisions."""
    options = revision.options
    kubectl = "kubectl" + (f" -n {options.namespace}" if options.namespace else "")
    own = f"{FLEET}={options.name},{REVISION}={revision.id}"
    earlier = f"{FLEET}={options.name},{REVISION},{REVISION}!={revision.id}"
    header = (
        f"# Revision {revision.id} of {options.name}, from `shardplan manifests`.\n"
        "# Once it is applied, these wait for it, and then remove any earlier revision:\n"
        f"#   {kubectl} rollout status deployment -l '{own}' &&\n"
        f"#   {kubectl} delete deployment --cascade=foreground -l '{earlier},{ROLE}=launcher' &&\n"
        f"#   {kubectl} delete deployment,service,pdb,configmap -l '{earlier}'\n"
    )
    objects = objects_of(revision)
    return header + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1 << 30)
