from tests.finetune.conftest import checkpoint, manifest  # noqa: F401
