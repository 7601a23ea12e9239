"""Workers, mapping and publishing need our own checkpoint. Other weights get the way to one."""

import os
import shlex

from shardplan import WeightsError
from shardplan_torch._weights.checkpoint import Checkpoint
from shardplan_torch._weights.opening import Weights, open_weights


def open_checkpoint(weights: Weights, user: str) -> Checkpoint:
    source = open_weights(weights)
    if not isinstance(source, Checkpoint):
        source.close()
        raise not_our_format(weights, user)
    return source


def not_our_format(weights: object, user: str) -> WeightsError:
    if isinstance(weights, str | os.PathLike):
        cure = f"`shardplan convert {shlex.quote(os.fspath(weights))} FOLDER` writes one"
    else:
        cure = "save_weights(model, folder, weights=...) writes one"
    return WeightsError(f"{user} needs a checkpoint in shardplan's own format. {cure}")
