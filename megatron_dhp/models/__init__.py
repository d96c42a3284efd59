"""What the model families share: Megatron's decoder, the base of a vision tower, and the way weights come and go."""
