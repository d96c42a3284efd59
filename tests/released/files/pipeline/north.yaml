bytes_per_second: 100000000000.0
gpus: 4
link_to_next:
  bytes_per_second: 1200000000.0
  latency_seconds: 0.005
name: north
