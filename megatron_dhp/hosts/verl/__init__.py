"""verl's workers as the host. Its trainers run this engine under `model_engine=megatron_dhp`. See docs/verl.md."""
