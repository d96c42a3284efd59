"""Text-only decoders: Llama, Qwen2 and Qwen3."""
