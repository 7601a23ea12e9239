# One L4 GPU and the memory of its host.
topology:
  device_groups:
    - {name: gpu, compute_device: cuda, world_size: 1, memory: 22GiB, reserve: 4GiB, hardware: l4}
    - {name: host, compute_device: cpu, world_size: 1, memory: 128GiB}
