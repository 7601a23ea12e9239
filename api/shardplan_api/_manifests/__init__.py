"""`shardplan manifests`: a fleet as plain Kubernetes YAML. docs/kubernetes.md describes it."""

from shardplan_api._manifests.options import ManifestOptions, parse_folder
from shardplan_api._manifests.revision import Revision
from shardplan_api._manifests.text import manifests_text

__all__ = ["ManifestOptions", "Revision", "manifests_text", "parse_folder"]
