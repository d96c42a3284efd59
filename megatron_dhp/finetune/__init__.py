"""Vision-language training in Megatron-LM's loop: what `scripts/pretrain_vlm.py` runs."""
