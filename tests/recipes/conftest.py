import sys

import pytest


@pytest.fixture
def recipe(tmp_path):
    def write(text, name="recipe.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


@pytest.fixture
def parse(monkeypatch):
    """Megatron-LM's own `parse_args` under our hooks, with the flags of pretrain_vlm.py or without."""
    from megatron.training import arguments

    import megatron_dhp
    from megatron_dhp.finetune.arguments import add_vlm_arguments

    def run(*flags, vlm=True, world_size=8):
        monkeypatch.setattr(sys, "argv", ["script.py", *map(str, flags)])
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        return arguments.parse_args(add_vlm_arguments if vlm else None)

    megatron_dhp.install()
    yield run
    megatron_dhp.uninstall()
