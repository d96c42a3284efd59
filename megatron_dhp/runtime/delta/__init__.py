"""Gated delta net layers over a group of any size. docs/linear-attention.md gives the method."""
