"""What `megatron-dhp verify` proves and measures on a user's devices."""
