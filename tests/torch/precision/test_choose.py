"""`choose_data_types`, held against the model that is then really served."""

import itertools
import re
import shlex
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.precision import Ranker, drift_of, served, synthetic_samples, trained
from shardplan import InvalidRequestError, ModelError, WeightsError
from shardplan_api._cli import main
from shardplan_torch import choose_data_types, save_weights
from shardplan_torch._precision.knapsack import cheapest
from shardplan_torch._sources.training.source import TrainingWeights
from tests.support import step_models
from tests.support.builders import collection, digest_of

pytestmark = pytest.mark.filterwarnings("error:.*batches:RuntimeWarning")


@pytest.fixture(scope="module")
def clicks():
    torch.manual_seed(0)
    ids, labels = synthetic_samples(24_000)
    model = trained(ids[:8000], labels[:8000], (ids.max(0).values + 1).tolist())
    return model, [(x,) for x in ids[8000:16_000].chunk(16)], ids[16_000:]


@pytest.mark.parametrize("quantizer", ["minmax", "refit"])
@pytest.mark.parametrize("budget", [0.003, 0.03])
def test_the_served_model_keeps_to_the_budget_on_unseen_batches(clicks, budget, quantizer):
    model, batches, unseen = clicks
    choice = choose_data_types(model, batches, budget, quantizer=quantizer)
    ours = served(model, choice)
    assert 0.1 * budget < drift_of(ours(unseen), model(unseen)) < 1.1 * budget
    held_out = torch.cat([x for (x,) in batches[3::4]])
    assert choice.drift == pytest.approx(drift_of(ours(held_out), model(held_out)), rel=0.05)
    assert choice.bytes == sum(
        m.read_rows(m.spec.tables[0].name, 0, m.num_embeddings).numel() for m in ours.tables
    )


def test_more_bytes_drift_less_and_too_few_are_refused_with_the_least(clicks):
    model, batches, _ = clicks
    least = 12 * sum(len(table.weight) for table in model.tables)
    small, large = (choose_data_types(model, batches, max_bytes=x) for x in (least, "1MiB"))
    assert (small.bytes, set(small.values())) == (least, {"INT2"})
    assert large.bytes <= 2**20
    assert large.drift < small.drift / 10
    with pytest.raises(InvalidRequestError, match=f"below the {least:,} bytes"):
        choose_data_types(model, batches, max_bytes=least - 1)
    with pytest.raises(InvalidRequestError, match="That needs") as refusal:
        choose_data_types(model, batches, 0.001, 1.5 * least)
    size, drift = re.search(r"needs ([\d,]+) .* drift is (\S+)", str(refusal.value)).groups()
    assert choose_data_types(model, batches, float(drift), 1.5 * least).bytes <= 1.5 * least
    assert choose_data_types(model, batches, 0.001, int(size.replace(",", ""))).drift <= 0.001


def test_a_metric_takes_the_place_of_the_drift(clicks):
    def divergence(p, q):
        return float((p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).mean())

    model, batches, unseen = clicks
    choice = choose_data_types(model, batches, 2e-4, metric=divergence)
    assert 0.4e-4 < divergence(model(unseen), served(model, choice)(unseen)) < 2.2e-4
    with pytest.raises(InvalidRequestError, match="is below the 1 of FP32"):
        choose_data_types(model, batches, 0.5, metric=lambda *_: 1)


def test_a_model_on_meta_reads_few_rows_of_its_checkpoint_and_stays_as_it_was(monkeypatch):
    torch.manual_seed(0)
    real, read, rows = Ranker([10**6, 50], 16), TrainingWeights.read, []
    monkeypatch.setattr(TrainingWeights, "read", lambda *x: rows.append(x[-1] - x[-2]) or read(*x))
    batches = [(torch.randint(50, [200, 2]),) for _ in range(16)]
    with torch.device("meta"):
        model = Ranker([10**6, 50], 16)
    choice = choose_data_types(model, batches, 0.02, weights=real.state_dict())
    assert choice == choose_data_types(real, batches, 0.02)
    assert sum(rows) <= 16 * 2 * 50
    assert model.training
    assert all(type(x) is nn.Parameter and x.is_meta for x in model.parameters())
    with pytest.raises(WeightsError, match="meta device"):
        choose_data_types(model, batches, 0.02)
    tables = {k: x for k, x in real.state_dict().items() if k.startswith("tables")}
    with pytest.raises(WeightsError, match=r"no 'top\.0\.weight'"):
        choose_data_types(model, batches, 0.02, weights=tables)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.history = nn.Embedding(90, 16), nn.EmbeddingBag(90, 16, padding_idx=3)
        self.narrow, self.unused = nn.Embedding(90, 12), nn.Embedding(90, 16)
        self.padded, self.head = nn.Embedding(90, 16, padding_idx=0), nn.Linear(16, 90)
        self.history.weight = self.head.weight = self.items.weight

    def forward(self, ids):
        rows = self.items(ids[:, 0]) + self.history(ids) + self.padded(0 * ids[:, 0])
        scores = self.head(rows) + self.narrow(ids[:, 1]).sum(1, keepdim=True)
        ids += 1000
        return {"scores": scores.masked_fill(torch.arange(90) == 0, -torch.inf), "ids": ids}


def test_tied_narrow_and_unread_tables():
    model, batches = Odd(), [torch.randint(90, [64, 5]) for _ in range(16)]
    with pytest.warns(RuntimeWarning, match="too little of table 'unused', 'padded'"):
        choice = choose_data_types(model, batches, 10)
    tied = {"items": "INT2", "history": "INT2"}
    assert choice == tied | {"narrow": "INT8", "unused": "FP32", "padded": "FP32"}
    ids, ours = torch.cat(batches[3::4]), served(model, choice)
    ours.head.weight = nn.Parameter(ours.items.weight)
    before, after = (x(ids.clone())["scores"][:, 1:].detach() for x in (model, ours))
    assert choice.drift == pytest.approx(drift_of(after, before), rel=0.05)


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (step_models.managed_collision, step_models.raw_batch),
        (lambda: step_models.managed_collision(step_models.mpzch, False), step_models.raw_batch),
        (step_models.feature_processed, step_models.row_batch),
    ],
)
def test_collections_with_steps_take_their_state_from_the_weights(tmp_path, build, batch):
    def metric(*pair):
        before, after = (torch.cat([x.values().flatten() for x in values_in(y)]) for y in pair)
        return drift_of(after, before)

    def values_in(answer):
        answer = answer[0] if isinstance(answer, tuple) else answer
        return answer.values() if isinstance(answer, dict) else [answer]

    real, batches = build(), [batch(80, seed) for seed in range(12)]
    save_weights(real, tmp_path)
    with torch.device("meta"):
        model = build()
    choice = choose_data_types(model, batches, 0.05, weights=tmp_path, metric=metric)
    ours = served(real, choice)
    assert (
        0
        < choice.drift
        == pytest.approx(np.mean([metric(real(x), ours(x)) for x in batches[3::4]]), rel=0.01)
    )


class Pair(nn.Module):
    """`use` is what it adds from its second table."""

    def __init__(self, use, second=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.use = nn.Embedding(90, 16), second or nn.Embedding(90, 16), use
        self.observer, self.kept = torch.ao.quantization.FakeQuantize(), 2 * self.a.weight[0]

    def forward(self, ids):
        self.observer(rows := self.a(ids))
        return rows + self.use(self.b, ids, rows)


IDS = [torch.randint(90, [64], generator=torch.Generator().manual_seed(n)) for n in range(16)]


@pytest.mark.parametrize(
    "use",
    [
        lambda b, ids, rows: b(ids[ids == 7] + ids[0] % 2).sum(0),
        lambda b, ids, rows: b(0 * ids),
        lambda b, ids, rows: rows.type_as(b.weight),
        lambda b, ids, rows: 0 * b.weight.norm(),
    ],
    ids=["rarely", "one default id", "its type", "for nothing"],
)
def test_a_table_that_is_hardly_read_is_not_taken_for_a_harmless_one(use):
    before = deepcopy((model := Pair(use)).state_dict())
    with pytest.warns(RuntimeWarning, match="too little of table 'b',"):
        assert choose_data_types(model, IDS, 10) == {"a": "INT2", "b": "FP32"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_type_that_cannot_hold_a_row_is_left_out():
    model = Pair(lambda b, ids, rows: b.weight[ids])
    model.b.weight.data[5, 0] = torch.nan
    assert choose_data_types(model, IDS, 10) == {"a": "INT2", "b": "FP16"}


@pytest.mark.parametrize("count", [1, 3])
def test_it_says_when_there_are_too_few_batches(clicks, count):
    with pytest.warns(RuntimeWarning, match="too few batches"):
        choice = choose_data_types(clicks[0], clicks[1][:count], 0.02)
    assert "too few batches" in str(choice)


def test_it_shows_each_table_a_plot_and_flags_that_convert_takes(clicks, tmp_path):
    model, batches, _ = clicks
    choice = choose_data_types(model, batches, 0.03, quantizer="refit")
    for text in (str(choice), choice._repr_html_()):
        assert all(x in text for x in (*choice, "Share of drift", "■", "INT2", choice.flags))
    torch.save(model.state_dict(), tmp_path / "a.pt")
    paths = [str(tmp_path / name) for name in ("a.pt", "converted")]
    with pytest.raises(SystemExit, match="0"):
        main(["convert", *paths, "--path", "tables.*", *shlex.split(choice.flags)])
    save_weights(model, tmp_path / "saved", data_type=choice)
    assert digest_of(tmp_path / "saved") == digest_of(tmp_path / "converted")
    assert (choice.copy() | {"tables_0": "INT8"}).quantizer == "refit"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "or max_bytes is needed"),
        ({"max_drift": "1%"}, "is a number from 0 up"),
        ({"max_drift": float("nan")}, "is a number from 0 up"),
        ({"max_bytes": "lots"}, "a size such as"),
        ({"max_drift": 1, "batches": []}, "are 1 to 4,096 tuples"),
        ({"max_drift": 1, "batches": itertools.repeat(())}, "are 1 to 4,096 tuples"),
    ],
)
def test_a_bad_argument_is_named(clicks, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        choose_data_types(clicks[0], **{"batches": clicks[1]} | options)


def test_a_model_or_a_batch_that_cannot_be_measured_says_why(clicks):
    model, batches, _ = clicks
    with pytest.raises(ModelError, match="is a list of tuples of its arguments"):
        choose_data_types(model, [(1, 2)], 0.1)
    with pytest.raises(ModelError, match="metric is not finite"):
        choose_data_types(model, batches, max_bytes="1GB", metric=lambda *_: torch.nan)
    with pytest.raises(ModelError, match="already quantized"):
        choose_data_types(collection(step_models.TABLES), batches, 0.1)
    with pytest.raises(ModelError, match="has id -1, but table 'tables_0'"):
        choose_data_types(model, [(torch.full([1, 5], -1),)], 0.1)
    (constant := deepcopy(model)).register_forward_hook(lambda *_: torch.zeros(3))
    with pytest.raises(ModelError, match="no floats that vary"):
        choose_data_types(constant, batches, 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_is_exact_over_many_orders_of_magnitude(seed):
    rng = np.random.default_rng(seed)
    sizes = np.outer(10 ** rng.uniform(6, 10, 5), [1, 2, 4, 8]).round()
    drifts = np.outer(10 ** rng.uniform(-6, 0, 5), [1, 4e-2, 1e-4, 0])
    mixes = np.array(list(itertools.product(range(4), repeat=5)))
    for costs, weights in ((sizes, drifts), (drifts, sizes)):
        cost, weight = (x[range(5), mixes].sum(1) for x in (costs, weights))
        limit = rng.choice(weight) * (1 + 1e-12)
        found = cheapest(costs, weights, limit)
        assert weights[range(5), found].sum() <= limit
        assert costs[range(5), found].sum() <= 1.001 * cost[weight <= limit * (1 - 1e-5)].min(
            initial=np.inf
        )
