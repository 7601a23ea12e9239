model:
  modules:
  - path: sparse
    kind: embedding_bag
    is_weighted: false
    output_dtype: FP16
    output_device: {device_group: gpu, rank: 1}
    output: gathered
    tables:
    - name: a
      num_embeddings: 1000
      embedding_dim: 16
      data_type: INT4
      feature_names: [x, y]
      pooling: MEAN
      pooling_factors: [1.0, 2.5]
      max_pooling_factors: 8.0
      access_cdf:
      - [10, 0.5]
    - name: b
      num_embeddings: 1000
      embedding_dim: 16
      data_type: INT8
      feature_names: [b]
      pooling: SUM
      pooling_factors: 1.0
      max_pooling_factors: 1.0
      access_cdf: null
topology:
  device_groups:
  - name: gpu
    compute_device: cuda
    world_size: 2
    local_world_size: null
    remote: false
    memory: 17179869184
    reserve: [512B, 0]
    devices: [3, 1]
    hardware:
      preset: t4
      launch_us: 1e-05
      feature_us: 0.01
      bag_ns: 0.27
      id_ns: 0.27
      element_ns: 0.000675
      unpack_ns: 0.0
      cache_bytes: 4194304
      cache_reach: 1.0
      miss_ns: 0.0
      read_gb_per_s: 320.0
      write_gb_per_s: 320.0
      route_ns: 11.0
      piece_us: 0.05
      copy_us: 0.5
      merge_gb_per_s: 160.0
      peer_link: {latency_us: 5.0, gb_per_s: 16.0}
      host_link: {latency_us: 5.0, gb_per_s: 8.0}
      network_link: {latency_us: 25.0, gb_per_s: 12.5}
    preferred_sharding_types: null
  - name: pool
    compute_device: cpu
    world_size: 1
    local_world_size: 1
    remote: true
    memory: 17179869184
    reserve: 0
    devices: null
    hardware:
      preset: cpu
      launch_us: 32.0
      feature_us: 0.48
      bag_ns: 5.3
      id_ns: 6.7
      element_ns: 0.085
      unpack_ns: 0.077
      cache_bytes: 1048576
      cache_reach: 256.0
      miss_ns: 34.0
      read_gb_per_s: 7.4
      write_gb_per_s: 4.8
      route_ns: 11.0
      piece_us: 0.53
      copy_us: 100.0
      merge_gb_per_s: 2.3
      peer_link: {latency_us: 0.0, gb_per_s: 1000.0}
      host_link: {latency_us: 5.0, gb_per_s: 64.0}
      network_link: {latency_us: 100.0, gb_per_s: 12.5}
    preferred_sharding_types: [row_wise]
batch_size: 8
constraints:
  a:
    device_group: gpu
    sharding_types: [table_wise]
    ranks: [0, 1]
    colocate: one
    preferred_sharding_types: []
preferred_sharding_types: [table_wise]
target: shardplan
previous: null
replan_tolerance: 0.1
