"""Samples and a plan in, a rank's micro-batches out."""
