"""Fine-tuning of any registered family in Megatron-LM's loop: what `scripts/pretrain_vlm.py` runs."""
