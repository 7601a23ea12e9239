"""A model with two collections and dense layers, whose answer shows the version of each."""

import torch
from torch import nn

from shardplan_torch import Publisher, load_dense, save_weights, shard
from tests.support.builders import (
    TOPOLOGY,
    Table,
    float_collection,
    make_batch,
    plan_for,
    row_wise,
    table_wise,
)

ROWS, DIM = 20, 16
PLACEMENTS = {"user": row_wise(0, 1), "item": table_wise(1)}


class Towers(nn.Module):
    """All of its weights are `value`."""

    def __init__(self, value=0, rows=ROWS, dim=DIM, width=2):
        super().__init__()
        self.users = float_collection([Table("user", rows, dim)])
        self.items = float_collection([Table("item", rows, dim)])
        self.top = nn.Linear(width, 1)
        for weight in self.parameters():
            nn.init.constant_(weight, value)

    def forward(self, batch):
        user, first = self.users(batch).values()[:, 0], self.top.weight[0, 0] + 0
        item, last = self.items(batch).values()[:, 0], self.top.bias[0] + 0
        return torch.stack([user, item, first.expand_as(user), last.expand_as(user)], 1).detach()


def ids_of(*ids):
    return make_batch({name: [[id_] for id_ in ids] for name in ("user", "item")})


def shown(model, id_=0):
    """The values that one call sees: of `user`, of `item`, and of the two dense tensors."""
    return model(ids_of(id_))[0].tolist()


def towers_plan(rows=ROWS, placements=PLACEMENTS, topology=TOPOLOGY, data_type="FP32"):
    return plan_for(Towers(rows=rows), placements, topology, data_type=data_type)


def save(folder, value, **options):
    return save_weights(Towers(value), folder, **options)


def serve(folder, plan=None, **options):
    """As a server starts: on the meta device, and with the folder's dense layers."""
    model = shard(Towers().to("meta"), plan or towers_plan(), weights=folder, **options)
    load_dense(model, folder)
    return model


def rows(value, ids=(0,), tables=("user", "item"), dim=DIM):
    return {name: (list(ids), torch.full((len(ids), dim), float(value))) for name in tables}


def dense(value):
    return Towers(value).top.state_dict(prefix="top.")


def publish_all(folder, value, step=None, ids=(0,)):
    return Publisher(folder).publish(rows(value, ids), dense(value), step)
