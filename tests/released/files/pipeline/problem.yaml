layers:
- count: 8
  output_bytes: 34000000.0
  parameter_bytes: 400000000.0
  seconds: 0.12
micro_batches: 32
sites:
- bytes_per_second: 100000000000.0
  gpus: 4
  link_to_next:
    bytes_per_second: 1200000000.0
    latency_seconds: 0.005
  name: north
- bytes_per_second: 25000000000.0
  gpus: 6
  memory_bytes: 24000000000.0
  name: south
  speed: 0.5
version: 1
