"""Measures the costs that plans are made from, on the run's own model, devices and links."""
