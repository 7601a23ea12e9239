"""Workers, mapping and publishing need our own checkpoint. Other weights get the way to one."""

import os
import shlex

from shardplan import WeightsError
from shardplan_torch._weights.checkpoint import Checkpoint
from shardplan_torch._weights.opening import open_weights
from shardplan_torch._weights.training.formats import is_training_checkpoint


def open_checkpoint(
    folder: str | os.PathLike[str],
    user: str,
    lineage: str | None = None,
    version: int | None = None,
) -> Checkpoint:
    if is_training_checkpoint(folder):
        open_weights(folder).close()  # which raises if they are no weights at all
        raise not_our_format(folder, user)
    return Checkpoint(folder, lineage, version)


def not_our_format(weights: object, user: str) -> WeightsError:
    if isinstance(weights, str | os.PathLike):
        cure = f"`shardplan convert {shlex.quote(os.fspath(weights))} FOLDER` writes one"
    else:
        cure = "save_weights(model, folder, weights=...) writes one"
    return WeightsError(f"{user} needs a checkpoint in shardplan's own format. {cure}")
