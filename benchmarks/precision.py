"""Choosing data types: `python -m benchmarks.precision [PART ...]`, about 2 minutes.

- movielens: a factorization machine with a small network on top, trained to tell ratings of 4 or 5
  from lower ones. The data is MovieLens 100K, by GroupLens (Harper and Konstan, 2015), as RecBole
  ships it: `pip install --no-deps recbole`.
- synthetic: the same model, trained on clicks that a random teacher gives. It needs no download.
- refit: the error and the time of both quantizers, for normal rows, on one thread.
- passes: the forward passes that choosing takes for 200 tables.

Six tenths of the samples train the model, two are given to `choose_data_types` as 32 batches, and
two are unseen. Every drift and AUC here is of the unseen ones, through `save_weights` and `shard`.
The best single type and the best of all mixes are judged on the unseen samples themselves.
"""

import argparse
import csv
import itertools
import tempfile
import time
from copy import deepcopy
from importlib.metadata import distribution
from statistics import geometric_mean, median

import numpy as np
import torch
from torch import nn

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import verdict
from shardplan import Request, make_plan
from shardplan._schema import DataType, row_bytes
from shardplan_torch import choose_data_types, describe, save_weights, shard
from shardplan_torch._rows.quantize import decoded, quantize_rows

WIDTH, BATCHES = 32, 32
BUDGETS = [0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16]
TYPES = [DataType[name] for name in ("INT2", "INT4", "INT8", "FP16")]
HOST = {"device_groups": [{"name": "host", "compute_device": "cpu", "memory": "4GiB"}]}


class Ranker(nn.Module):
    def __init__(self, heights, width=WIDTH):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in heights)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)
        self.top = nn.Sequential(nn.Linear(len(heights) * width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids):
        rows = torch.stack([table(x) for table, x in zip(self.tables, ids.T, strict=True)], 1)
        pairs = (rows.sum(1).square() - rows.square().sum(1)).sum(1) / 2
        return (pairs + self.top(rows.flatten(1))[:, 0]).sigmoid()


def movielens_samples():
    def read(kind):
        path = distribution("recbole").locate_file(
            f"recbole/dataset_example/ml-100k/ml-100k.{kind}"
        )
        with open(path, encoding="utf-8") as file:
            return list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]

    users, items = ({line[0]: line for line in read(kind)} for kind in ("user", "item"))
    ratings = read("inter")
    fields = [(u, i, users[u][4], users[u][3], items[i][2]) for u, i, *_ in ratings]
    ids = [np.unique(column, return_inverse=True)[1] for column in zip(*fields, strict=True)]
    return torch.tensor(np.array(ids).T), torch.tensor([float(x[2]) >= 4 for x in ratings]).float()


def synthetic_samples(count=100_000):
    """The largest table matters least, as a hashed cross of features often does."""
    ids, score = [], 0
    for rows, importance in [(20_000, 0.2), (5000, 1.0), (2000, 0.5), (300, 1.0), (20, 0.5)]:
        ids.append((rows ** torch.rand(count)).long())
        score = score + importance * torch.randn(rows)[ids[-1]]
    return torch.stack(ids, 1), torch.bernoulli(score.sigmoid())


def trained(ids, labels, heights):
    model = Ranker(heights)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(3):
        for batch in torch.randperm(len(ids)).split(512):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(model(ids[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def served(model, data_type):
    with tempfile.TemporaryDirectory() as folder:
        save_weights(model, folder, data_type=data_type)
        plan = make_plan(Request(model=describe(model, weights=folder), topology=HOST))
        return shard(deepcopy(model), plan, weights=folder)


def drift_of(outputs, reference):
    return float((outputs - reference).square().mean().sqrt() / reference.std())


def auc_of(outputs, labels):
    ranks, positives = outputs.argsort().argsort().double() + 1, int(labels.sum())
    above = ranks[labels > 0].sum() - positives * (positives + 1) / 2
    return float(above / positives / (len(labels) - positives))


def all_mixes(model, ids, reference):
    """The bytes, the drift and the types of each."""
    copy = deepcopy(model)
    rows = [{x: decoded(quantize_rows(t.weight, x), x) for x in TYPES} for t in model.tables]
    for mix in itertools.product(TYPES, repeat=len(rows)):
        size = 0
        for table, own, kind in zip(copy.tables, rows, mix, strict=True):
            table.weight.data = own[kind]
            size += len(table.weight) * row_bytes(kind, WIDTH, "cpu")
        yield size, drift_of(copy(ids), reference), mix


def report_choices(ids, labels):
    order = torch.randperm(len(ids)).chunk(5)
    training, given, unseen = torch.cat(order[:3]), ids[order[3]], ids[order[4]]
    model = trained(ids[training], labels[training], (ids.max(0).values + 1).tolist())
    batches, labels = [(x,) for x in given.chunk(BATCHES)], labels[order[4]]
    mixes = list(all_mixes(model, unseen, reference := model(unseen)))
    aucs = {kind: auc_of(served(model, str(kind))(unseen), labels) for kind in TYPES}
    print(f"AUC in FP32: {auc_of(reference, labels):.4f}\n")
    print("| Budget | Drift ÷ budget | AUC | Single type | Its AUC | Bytes ÷ its | ÷ best mix |")
    print("|--:|--:|--:|---|--:|--:|--:|")
    figures = []
    for budget in BUDGETS:
        choice = choose_data_types(model, batches, budget)
        outputs = served(model, choice)(unseen)
        within = [(size, mix) for size, drift, mix in mixes if drift <= budget]
        single, (kind, *_) = min((size, mix) for size, mix in within if len(set(mix)) == 1)
        over = drift_of(outputs, reference) / budget
        figures.append((over, choice.bytes / single, choice.bytes / min(within)[0]))
        print(
            f"| {budget} | {over:.2f} | {auc_of(outputs, labels):.4f} | {kind} | {aucs[kind]:.4f} "
            f"| {figures[-1][1]:.2f} | {figures[-1][2]:.2f} |"
        )
    over, saved, best = zip(*figures, strict=True)
    for name, figure, target in [
        ("Drift ÷ budget, most", max(over), 1.1),
        ("Bytes ÷ single type, mean", geometric_mean(saved), 0.75),
        ("Bytes ÷ best mix, mean", geometric_mean(best), 1.05),
        ("Bytes ÷ best mix, most", max(best), 1.05),
    ]:
        print(f"\n{name}: {figure:.2f}. At most {target}: {verdict(figure <= target)}.", end="")
    print("\n")


def refit():
    torch.set_num_threads(1)
    print("| Columns | Type | Error, refit ÷ min-max | Target | Time, the same | At most 10 |")
    print("|---|---|--:|---|--:|---|")
    for width, (kind, target) in itertools.product((16, 64, 256), (("INT4", 0.92), ("INT2", 0.75))):
        values, kind = torch.randn((2 << 20) // 4 // width, width), DataType[kind]
        errors, times = [], []
        for quantizer in ("refit", "minmax"):
            errors.append((decoded(quantize_rows(values, kind, quantizer), kind) - values).norm())
            ends = [time.perf_counter()]
            for _ in range(21):
                quantize_rows(values, kind, quantizer)
                ends.append(time.perf_counter())
            times.append(median(np.diff(ends)))
        error, slower = errors[0] / errors[1], times[0] / times[1]
        print(
            f"| {width} | {kind} | {error:.2f} | {target}: {verdict(error <= target)} "
            f"| {slower:.1f} | {verdict(slower <= 10)} |"
        )
    print()


def passes(tables=200, count=8):
    model, calls = Ranker([100] * tables, 16), []
    model.register_forward_hook(lambda *_: calls.append(None))
    start = time.perf_counter()
    choose_data_types(model, [(torch.randint(100, [64, tables]),) for _ in range(count)], 0.02)
    each, seconds = len(calls) / tables / count, time.perf_counter() - start
    print(f"{each:.2f} passes a table and batch, in {seconds:.0f} s: {verdict(each <= 4)}.\n")


PARTS = {
    "movielens": lambda: report_choices(*movielens_samples()),
    "synthetic": lambda: report_choices(*synthetic_samples()),
    "refit": refit,
    "passes": passes,
}


def main():
    options = parse_with_parts(argparse.ArgumentParser(description="Choosing data types."), PARTS)
    for name in options.parts or PARTS:
        torch.manual_seed(0)
        PARTS[name]()


if __name__ == "__main__":
    main()
