# Four tables over one GPU and its host.
# Plan it with `shardplan plan FILE`. `shardplan_torch.describe(model)` gives the `model` part.
model:
  modules:
    - path: sparse          # as in named_modules()
      kind: embedding_bag   # pooled; "embedding" is a sequence collection
      tables:               # INT8 unless data_type says INT4, INT2, FP16 or FP32
        - {name: users, num_embeddings: 200000000, embedding_dim: 128}
        - {name: items, num_embeddings: 40000000, embedding_dim: 128, pooling_factors: 20}
        - {name: queries, num_embeddings: 5000000, embedding_dim: 64, pooling_factors: 4}
        - {name: countries, num_embeddings: 250, embedding_dim: 16}
topology:
  device_groups:            # memory is per rank; reserve is kept free for the dense model
    - {name: gpu, compute_device: cuda, world_size: 1, memory: 22GiB, reserve: 4GiB, hardware: l4}
    - {name: host, compute_device: cpu, world_size: 1, memory: 128GiB}
batch_size: 256             # the largest batch that memory is promised for
# constraints:              # by a table's name or a glob
#   items: {device_group: gpu}
#   "*": {sharding_types: [table_wise, row_wise]}
