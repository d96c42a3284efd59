"""Reads a manifest's row, in the layouts of ms-swift, LLaMA-Factory, InternVL, Qwen and TRL, into a conversation.

A key that would change what is seen or supervised is followed, or the row is refused. Any other key is metadata.
"""
