"""Qwen3.5, dense and with experts, and its text-only checkpoints."""
