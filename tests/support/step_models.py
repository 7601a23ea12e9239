"""Modules with steps in front of their lookups, and a table of every sharding type."""

import random

import torch
from torch import nn

from tests.support.builders import float_collection, make_batch, random_batch
from tests.support.oracle import tensors
from tests.support.sharded_models import TABLES

# isort: split
import torchrec
from torchrec.modules import feature_processor_ as processors
from torchrec.modules import mc_embedding_modules as managed
from torchrec.modules import mc_modules
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.quant import embedding_modules as quant

CPU = torch.device("cpu")
# One table is read by two features.
TABLES = [t._replace(features=("rows", "more")) if t.name == "rows" else t for t in TABLES]
# A weighted bag is a sum.
SUMS = [table._replace(pooling="SUM") for table in TABLES]
KEYS = [name for table in TABLES for name in table.features or [table.name]]
RAW_IDS = [random.Random(n).getrandbits(62) for n in range(90)]


def known_ids(seed):
    """Those of `RAW_IDS` that a table has seen in training."""
    return torch.tensor(random.Random(seed).sample(RAW_IDS, 60))


def mch(seed, rows=100, **options):
    """TorchRec's MCH, trained unless it is on the meta device."""
    device = torch.get_default_device()
    policy = mc_modules.LFU_EvictionPolicy()
    module = mc_modules.MCHManagedCollisionModule(rows, device, policy, 1, **options)
    if device == CPU:
        module({"t": torchrec.JaggedTensor(known_ids(seed), lengths=torch.tensor([60]))})
    return module


def mpzch(seed, rows=100, **options):
    """TorchRec's MPZCH. Only a GPU trains one, so ids are put a few rows after their hashes."""
    options = {"total_num_buckets": 4, "max_probe": 8} | options
    module = HashZchManagedCollisionModule(rows, torch.get_default_device(), **options).eval()
    if module.device == CPU:
        ids = known_ids(seed) % (options.get("input_hash_size") or 2**62)
        empty = HashZchManagedCollisionModule(rows, CPU, **options | _AT_THE_HASH).eval()
        jagged = torchrec.JaggedTensor(ids, lengths=torch.ones_like(ids))
        slots = empty({"t": jagged})["t"].values() + ids % 3
        module._hash_zch_identities.data[slots % rows, 0] = module.input_mapper(ids)[0]
    return module


_AT_THE_HASH = {"disable_fallback": False, "opt_in_prob": -1, "eviction_policy_name": None}


def managed_collision(remap=mch, pooled=True, seed=0, *, quantized=False, returns=True, **options):
    """`options` are those of `float_collection`."""
    tables = SUMS if options.get("weighted") else TABLES
    inner = float_collection(tables, pooled, seed=seed, **options)
    configs = inner.embedding_bag_configs() if pooled else inner.embedding_configs()
    remaps = {table.name: remap(10 * seed + n) for n, table in enumerate(tables)}
    if quantized:
        configs = [table.config(pooled) for table in tables]
    collisions = mc_modules.ManagedCollisionCollection(remaps, configs)
    if quantized:
        fields = _quantized(inner) | {"managed_collision_collection": collisions}
        if pooled:
            weighted = inner.is_weighted()
            return quant.QuantManagedCollisionEmbeddingBagCollection(
                configs, weighted, **fields
            ).eval()
        return quant.QuantManagedCollisionEmbeddingCollection(configs, **fields).eval()
    if pooled:
        return managed.ManagedCollisionEmbeddingBagCollection(inner, collisions, returns).eval()
    return managed.ManagedCollisionEmbeddingCollection(inner, collisions, returns).eval()


def _quantized(collection):
    rows = {}
    quant.quantize_state_dict(collection, rows, {t.name: torchrec.DataType.INT8 for t in TABLES})
    return {"device": CPU, "table_name_to_quantized_weights": rows}


def position_collection():
    """The last feature has no weights of its own."""
    return processors.PositionWeightedModuleCollection(dict.fromkeys(KEYS[:-1], 4))


def position_dict():
    return {key: processors.PositionWeightedModule(4) for key in KEYS}


class Recency(processors.FeatureProcessor):
    """A user's own processor. It has state, changes ids, and differs in training."""

    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.ones(()))
        self.dropout = nn.Dropout()

    def forward(self, features):
        weights = self.dropout(torch.exp(-self.rate * features.values() / 100))
        return torchrec.JaggedTensor(features.values() // 2, weights, features.lengths())


def own_dict():
    return {key: Recency() for key in KEYS}


class Doubled(processors.PositionWeightedModuleCollection):
    """A user's own collection of processors."""

    def forward(self, features):
        features = super().forward(features)
        return torchrec.KeyedJaggedTensor(
            features.keys(), features.values(), 2 * features.weights(), features.lengths()
        )


def own_collection():
    return Doubled(dict.fromkeys(KEYS, 4))


def feature_processed(make=position_collection, seed=0, *, quantized=False):
    inner, made = float_collection(SUMS, weighted=True, seed=seed), make()
    generator = torch.Generator().manual_seed(seed)
    for weight in (nn.ModuleDict(made) if isinstance(made, dict) else made).parameters():
        weight.data.uniform_(0, 2, generator=generator)
    if not quantized:
        return FeatureProcessedEmbeddingBagCollection(inner, made).eval()
    configs = [table.config(True) for table in SUMS]
    fields = _quantized(inner) | {"feature_processor": made}
    return quant.FeatureProcessedEmbeddingBagCollection(configs, True, **fields).eval()


def raw_batch(size, seed=0, lengths=(0, 4), below=2**62):
    """Known and unknown raw ids, with weights, and with a key that no table reads."""
    rng = random.Random(seed)
    bags = {
        key: [
            [i % below for i in rng.choices(RAW_IDS, k=rng.randint(*lengths))] for _ in range(size)
        ]
        for key in ["unread", *reversed(KEYS)]
    }
    return make_batch(bags, [rng.random() for key in bags for bag in bags[key] for _ in bag])


def row_batch(size, seed=0):
    batch = random_batch(TABLES, size, seed)
    return torchrec.KeyedJaggedTensor(batch.keys(), batch.values(), lengths=batch.lengths())


def variable(batch, size, seed=0):
    """A batch of `size` samples, in which each key keeps only the first few of its bags."""
    rng, parts = random.Random(seed), batch.to_dict()
    strides = [rng.randint(1, batch.stride()) for _ in parts]
    lengths = [part.lengths()[:n] for part, n in zip(parts.values(), strides, strict=True)]
    kept = [(part, n.sum()) for part, n in zip(parts.values(), lengths, strict=True)]
    weighted = batch.weights_or_none() is not None
    return torchrec.KeyedJaggedTensor(
        batch.keys(),
        torch.cat([part.values()[:n] for part, n in kept]),
        torch.cat([part.weights()[:n] for part, n in kept]) if weighted else None,
        torch.cat(lengths),
        stride_per_key_per_rank=[[n] for n in strides],
        inverse_indices=(
            batch.keys(),
            torch.tensor([rng.choices(range(n), k=size) for n in strides]),
        ),
    )


def assert_same(found, expected):
    """Two modules' answers agree but for the order of sums, with any remapped batch."""
    if isinstance(expected, tuple):
        assert _fields(found[1]) == _fields(expected[1])
        found, expected = found[0], expected[0]
    assert list(found.keys()) == list(expected.keys())
    torch.testing.assert_close(tensors(found), tensors(expected), rtol=1e-5, atol=1e-5)
    for key, value in expected.items() if isinstance(expected, dict) else ():
        own = found[key]
        lengths = own.lengths if hasattr(own, "full") else own.lengths()
        assert lengths.tolist() == value.lengths().tolist()
        if not hasattr(own, "full"):
            torch.testing.assert_close(own.weights_or_none(), value.weights_or_none())


def _fields(batch):
    if batch is None:
        return None
    inverse = batch.inverse_indices_or_none() or ([], None)
    parts = batch.values(), batch.lengths(), batch.weights_or_none(), inverse[1]
    listed = [None if part is None else (part.dtype, part.tolist()) for part in parts]
    return batch.keys(), batch.stride_per_key(), inverse[0], listed
