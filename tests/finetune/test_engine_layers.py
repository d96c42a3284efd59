"""Our attention inside Megatron's Transformer Engine layer spec. Only the CUDA modules in it are stand-ins."""

from tests.finetune.jobs import RECOMPUTE, assert_same_training, flags_for, train


def _with_engine_spec():
    import torch
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.tensor_parallel import ColumnParallelLinear

    from megatron_dhp.models import vlm

    built = []

    class LayerNormLinear(ColumnParallelLinear):
        def __init__(self, input_size, *args, **kwargs):
            super().__init__(input_size, *args, **kwargs)
            self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))
            built.append(input_size)

        def forward(self, rows):
            return super().forward(torch.rms_norm(rows, rows.shape[-1:], self.layer_norm_weight, 1e-6))

    def engine_attention(*args, **kwargs):
        raise AssertionError("Transformer Engine's own attention was built")

    class Engine(LocalSpecProvider):
        def fuse_layernorm_and_linear(self):
            return True

        def column_parallel_layer_norm_linear(self):
            return LayerNormLinear

        def core_attention(self):
            return engine_attention

    gpt_layer_specs.get_backend = lambda *args, **kwargs: Engine()
    block_spec = vlm.block_spec

    def engine_spec(config, *rest):
        config.transformer_impl = "transformer_engine"
        try:
            return block_spec(config, *rest)
        finally:
            config.transformer_impl = "local"

    vlm.block_spec = engine_spec
    return built


def test_training_through_the_engines_spec(checkpoint, manifest, oracle, tmp_path):
    run = train(2, flags_for(checkpoint(), manifest, tmp_path / "log", *RECOMPUTE, steps=3), _with_engine_spec)
    assert len(run.values[0]) == 8, "the layers were not built from that spec"
    assert_same_training(run.steps, oracle(checkpoint()).steps[:3])
    assert (1, 1) in run.shapes() and len(run.shapes()) > 1
