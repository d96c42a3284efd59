layers:
- count: 8
  output_bytes: 34000000.0
  parameter_bytes: 400000000.0
  seconds: 0.12
micro_batches: 32
sites:
- north
- south
version: 1
