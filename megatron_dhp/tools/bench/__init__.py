"""Measured training: the solvers take turns on the same batches, inside real runs."""
