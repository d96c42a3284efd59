from tests.finetune.conftest import checkpoint, manifest, oracle  # noqa: F401
