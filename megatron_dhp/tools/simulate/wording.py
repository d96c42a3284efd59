"""Phrases that `simulate` and `report` share."""

import numpy as np

from megatron_dhp.tools.simulate.peers import Setting


def describe_layout(setting: Setting) -> str:
    degree, a2a = setting["degree"], setting["a2a"]
    if a2a == 1:
        return "no CP" if degree == 1 else f"CP {degree}, ring"
    return f"CP {degree}, a2a" if a2a == degree else f"CP {degree}, a2a {a2a} x ring {degree // a2a}"


def describe_lengths(sizes: np.ndarray) -> str:
    median, p90, p99, longest = np.percentile(sizes[:, 0], (50, 90, 99, 100), method="inverted_cdf")
    return f"{len(sizes):,} samples; tokens: median {median:,}, p90 {p90:,}, p99 {p99:,}, longest {longest:,}"
