# A request with no plan, to show the reason and the remedies.
model:
  modules:
    - path: sparse
      kind: embedding_bag
      tables:
        - {name: items, num_embeddings: 150000000, embedding_dim: 128, pooling_factors: 20}
        - {name: sellers, num_embeddings: 3000000, embedding_dim: 64}
topology:
  device_groups:
    - {name: gpu, compute_device: cuda, world_size: 2, memory: 22GiB, reserve: 4GiB, hardware: l4}
constraints:
  items: {sharding_types: [table_wise]}
