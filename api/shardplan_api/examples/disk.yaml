# A table larger than all memory, with its head on a GPU and its tail on disk.
model:
  modules:
    - path: sparse
      kind: embedding_bag
      tables:
        - name: videos
          num_embeddings: 10000000000
          embedding_dim: 128
          pooling_factors: 60
          # The first 10 million rows take 85% of the lookups, and the first 400 million 99.5%.
          access_cdf: [[10000000, 0.85], [100000000, 0.97], [400000000, 0.995]]
        - {name: channels, num_embeddings: 8000000, embedding_dim: 64, pooling_factors: 10}
topology:
  device_groups:
    - {name: gpu, compute_device: cuda, memory: 22GiB, reserve: 4GiB, hardware: a10g}
    - {name: host, compute_device: cpu, memory: 64GiB, cores: 16}
    # Its shards stay in the checkpoint's file. `memory` is the room on the disk.
    - {name: nvme, compute_device: cpu, memory: 4TiB, storage: disk, page_cache: 8GiB}
batch_size: 1024
