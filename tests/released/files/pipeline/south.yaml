bytes_per_second: 25000000000.0
gpus: 6
memory_bytes: 24000000000.0
name: south
speed: 0.5
