from tests.training.conftest import checkpoint, manifest, oracle  # noqa: F401
