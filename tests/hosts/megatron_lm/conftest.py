import numpy as np
import pytest


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix, random = tmp_path_factory.mktemp("documents") / "text", np.random.default_rng(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for length in random.integers(3, 70, 200):
        builder.add_document(np.append(random.integers(0, 60, length), 62), [length + 1])
    builder.finalize(f"{prefix}.idx")
    return prefix
