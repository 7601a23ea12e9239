"""A request's tables as arrays."""

import numpy as np

from shardplan._schema import BITS, OUTPUT_BYTES, Request, scale_bias_bytes


class TableArrays:
    """What the prices need of each table and of its module. Every array is by table."""

    def __init__(self, request: Request) -> None:
        modules = request.model.modules
        self.tables = request.model.tables()
        self.module = np.repeat(np.arange(len(modules)), [len(m.tables) for m in modules])
        self.pooled = np.array([m.pooled for m in modules])[self.module]
        self.gathered = np.array([m.output == "gathered" for m in modules])[self.module]
        self.output_bytes = np.array([OUTPUT_BYTES[m.output_dtype] for m in modules])[self.module]
        self.weighted = np.array([m.is_weighted for m in modules])[self.module]
        tables = [table for _, table in self.tables]
        self.rows = np.array([t.num_embeddings for t in tables], dtype=np.int64)
        self.dim = np.array([t.embedding_dim for t in tables], dtype=np.int64)
        self.bits = np.array([BITS[t.data_type] for t in tables])
        self.scale_bias = np.array([scale_bias_bytes(t.data_type) for t in tables])
        self.features = np.array([len(t.feature_names) for t in tables])
        self.ordered = np.array(["order" in t.steps for t in tables])
        self.ids = request.batch_size * np.array([t.mean_ids for t in tables])
        self.max_ids = np.array([t.max_ids for t in tables])
