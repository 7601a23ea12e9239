# A traffic target and a price list, for `shardplan size`.
model:
  modules:
    - path: sparse
      kind: embedding_bag
      tables:
        - {name: users, num_embeddings: 900000000, embedding_dim: 128}
        - name: items
          num_embeddings: 200000000
          embedding_dim: 128
          pooling_factors: 20
          # The first 2 million rows take 90% of the lookups, and the first 50 million 99.5%.
          access_cdf: [[2000000, 0.9], [50000000, 0.995]]
        - {name: countries, num_embeddings: 250, embedding_dim: 16}
batch_size: 64 # the samples in one request
# dense_ms is one core's time for a request, outside the lookups.
traffic: {requests_per_s: 2000, p99_ms: 30, dense_ms: 4}
spare: 1 # machines that may be lost at once
# The prices are made-up examples, in dollars an hour.
machines:
  - {name: compute, price: 0.70, cores: 16, memory: 32GiB}
  - {name: high-memory, price: 2.10, cores: 16, memory: 256GiB}
  - {name: storage, price: 1.40, cores: 16, memory: 128GiB, disk: 3TiB}
  - name: a10g
    price: 1.60
    cores: 16
    memory: 64GiB
    gpus: {count: 1, memory: 22GiB, hardware: a10g, dense_ms: 0.8}
