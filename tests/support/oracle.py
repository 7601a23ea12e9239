"""What a collection should answer, in plain torch. No FBGEMM kernel and no shardplan code runs."""

from collections import Counter
from copy import copy

import torch
from torchrec import KeyedTensor

BITS = {"INT8": 8, "INT4": 4, "INT2": 2}
FLOATS = {"FP32": torch.float32, "FP16": torch.float16}


def decode(rows, data_type, dim):
    """Stored rows as floats: an FP16 scale and bias, then integers packed lowest bits first."""
    rows = torch.Tensor.as_subclass(getattr(rows, "elem", rows), torch.Tensor)
    if data_type in FLOATS:
        dtype = FLOATS[data_type]
        return rows[:, : dim * dtype.itemsize].flatten().view(dtype).view(-1, dim).double()
    bits = BITS[data_type]
    scale, bias = rows[:, :4].flatten().view(torch.float16).view(-1, 2).double().unbind(1)
    packed = rows[:, 4 : 4 + dim * bits // 8, None].long()
    codes = (packed >> torch.arange(0, 8, bits)) & (2**bits - 1)
    return codes.flatten(1) * scale[:, None] + bias[:, None]


class Oracle:
    """A reference lookup, on its own float copy of a quantized collection's tables: `weights`."""

    def __init__(self, collection, clamp=False):
        self.clamp = clamp
        self.pooled = hasattr(collection, "embedding_bags")
        self.weighted = self.pooled and collection.is_weighted()
        self.dtype = collection.output_dtype()
        self.configs = (
            collection.embedding_bag_configs() if self.pooled else collection.embedding_configs()
        )
        stored = {
            spec[0]: rows
            for kernel in collection._emb_modules
            for spec, (rows, _) in zip(
                kernel.embedding_specs, kernel.split_embedding_weights(False), strict=True
            )
        }
        self.weights = {
            c.name: decode(stored[c.name], c.data_type.name, c.embedding_dim) for c in self.configs
        }

    def __call__(self, batch):
        """Each key's tensor. An id out of range is a row of zeros, or with `clamp` the nearest."""
        uses = Counter(feature for c in self.configs for feature in c.feature_names)
        lengths = batch.lengths_or_none()
        lengths = batch.offsets().diff() if lengths is None else lengths
        lengths = lengths.long().view(len(batch.keys()), len(lengths) // len(batch.keys()))
        counts = lengths.sum(1).tolist()
        ids = batch.values().long().split(counts)
        factors = batch.weights().split(counts) if self.weighted else [None] * len(counts)
        expected = {}
        for config in self.configs:
            for feature in config.feature_names:
                at = batch.keys().index(feature)
                key = feature if uses[feature] == 1 else f"{feature}@{config.name}"
                found = self._look_up(config, ids[at], lengths[at], factors[at])
                expected[key] = found.to(self.dtype)
        return expected

    def _look_up(self, config, ids, lengths, factors):
        table = self.weights[config.name]
        ids = ids.clamp(0, len(table) - 1) if self.clamp else ids
        valid = (ids >= 0) & (ids < len(table))
        rows = table[ids * valid] * valid[:, None]
        if not self.pooled:
            return rows
        if factors is not None:
            rows = rows * factors[:, None]
        samples = torch.arange(len(lengths)).repeat_interleave(lengths)
        sums = rows.new_zeros(len(lengths), table.shape[1]).index_add(0, samples, rows)
        return sums / lengths.clamp(min=1)[:, None] if config.pooling.name == "MEAN" else sums

    def check(self, result, batch):
        """Asserts that a collection's result for `batch` is right, in any of its forms."""
        expected, found = self(batch), tensors(result)
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert_close(found[key], value, key)

    def check_on_cuda(self, result, batch):
        """The same, but for CUDA's rounding of each integer row, and of INT2's sums, to FP16."""
        sizes = copy(self)
        sizes.weights = {name: table.abs() for name, table in self.weights.items()}
        absolute = copy(batch)
        absolute._weights = batch.weights().abs()
        expected, found, bounds = self(batch), tensors(result), sizes(absolute)
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert (found[key].shape, found[key].dtype) == (value.shape, value.dtype)
            allowed = bounds[key].double() * (2**-10 + torch.finfo(self.dtype).eps) + 1e-6
            assert ((found[key].double() - value).abs() <= allowed).all(), key


def tensors(result):
    """Each key's tensor on the CPU, from a KeyedTensor or a dict of JaggedTensor or Sharded."""
    if isinstance(result, KeyedTensor):
        parts = result.values().cpu().split(result.length_per_key(), 1)
        return dict(zip(result.keys(), parts, strict=True))
    return {k: (v.full() if hasattr(v, "full") else v.values()).cpu() for k, v in result.items()}


def assert_close(found, expected, key=""):
    """Equal but for one rounding of the output, and for the order of FP32 sums."""
    tolerance = max(torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=1e-5, msg=lambda text: f"{key}: {text}"
    )


def assert_identical(found, expected):
    """Two collections' results are the same, bit for bit, with their lengths, ids and layouts."""
    assert list(found.keys()) == list(expected.keys())
    torch.testing.assert_close(tensors(found), tensors(expected), rtol=0, atol=0)
    for key, value in expected.items() if isinstance(expected, dict) else ():
        if hasattr(value, "full"):
            assert (found[key].tiles, found[key].sharding) == (value.tiles, value.sharding)
            torch.testing.assert_close(found[key].lengths, value.lengths)
        else:
            torch.testing.assert_close(found[key].lengths(), value.lengths())
            torch.testing.assert_close(found[key].weights_or_none(), value.weights_or_none())
