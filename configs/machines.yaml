# A price list to start from. THE PRICES ARE MADE-UP EXAMPLES, in dollars an hour: put in your own.
# `cores` and `memory` are what a process gets, after the system's own share.
machines:
  - {name: small, price: 0.20, cores: 4, memory: 15GiB}
  - {name: compute, price: 1.40, cores: 32, memory: 62GiB}
  - {name: general, price: 0.80, cores: 16, memory: 62GiB}
  - {name: high-memory, price: 2.10, cores: 32, memory: 250GiB}
  - {name: large-memory, price: 6.70, cores: 64, memory: 1000GiB}
  - {name: storage, price: 1.40, cores: 16, memory: 124GiB, disk: 3TiB}
  - name: a10g
    price: 1.60
    cores: 16
    memory: 62GiB
    gpus: {count: 1, memory: 22GiB, hardware: a10g}
  - name: a100
    price: 32.00
    cores: 96
    memory: 1100GiB
    disk: 7TiB
    gpus: {count: 8, memory: 80GiB, hardware: a100}
