topology:
  device_groups:
  - name: gpu
    compute_device: cuda
    memory: 17179869184
    reserve: 2147483648
    devices: [0]
    hardware: {preset: t4}
  - name: host
    compute_device: cpu
    memory: 137438953472
    hardware: {preset: cpu, launch_us: 15.4, feature_us: 0.221, bag_ns: 1.66, id_ns: 1.87, element_ns: 0.0586,
      unpack_ns: 0.0686, cache_bytes: 4194304, cache_reach: 256, miss_ns: 20.3, read_gb_per_s: 6.98, write_gb_per_s: 22.7,
      route_ns: 4.81, piece_us: 0.361, merge_gb_per_s: 10.6}
