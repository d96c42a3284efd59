"""Our attention inside Megatron's Transformer Engine layer spec. Only the CUDA modules in it are stand-ins."""

from tests.families.test_decoders import HEAVY, texts  # noqa: F401
from tests.families.variants import write_variant
from tests.finetune.jobs import RECOMPUTE, assert_same_training, flags_for, train


def _with_engine_spec():
    import torch
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer import transformer_block

    from megatron_dhp.models import decoder, vlm

    built = []

    class LayerNormLinear(ColumnParallelLinear):
        def __init__(self, input_size, *args, **kwargs):
            super().__init__(input_size, *args, **kwargs)
            self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))
            built.append(input_size)

        def forward(self, rows):
            scale = self.layer_norm_weight + self.config.layernorm_zero_centered_gamma
            return super().forward(torch.rms_norm(rows, rows.shape[-1:], scale, 1e-6))

    def norm(config, *args, **kwargs):
        return (decoder.ZeroCentredRMSNorm if config.layernorm_zero_centered_gamma else decoder.RMSNorm)(
            config, *args, **kwargs
        )

    class GroupedExperts(torch.nn.Module):
        """With the parameters of Megatron's TEGroupedMLP."""

        def __init__(self, count, config, **unused):
            super().__init__()
            hidden, width = config.hidden_size, config.moe_ffn_hidden_size
            self.linear_fc1, self.linear_fc2 = (
                torch.nn.ParameterDict({f"weight{n}": torch.empty(shape) for n in range(count)})
                for shape in ((2 * width, hidden), (hidden, width))
            )
            built.append("grouped")

        def forward(self, rows, counts, probs):
            outputs = []
            for n, own in enumerate(rows.split(counts.tolist())):
                gate, up = (own @ self.linear_fc1[f"weight{n}"].T).chunk(2, dim=1)
                outputs.append((torch.nn.functional.silu(gate) * up) @ self.linear_fc2[f"weight{n}"].T)
            return torch.cat(outputs) * probs[:, None], None

    def engine_attention(*args, **kwargs):
        raise AssertionError("Transformer Engine's own attention was built")

    class Engine(LocalSpecProvider):
        def fuse_layernorm_and_linear(self):
            return True

        def column_parallel_layer_norm_linear(self):
            return LayerNormLinear

        def core_attention(self):
            return engine_attention

        def layer_norm(self, *args, **kwargs):
            return norm

        def grouped_mlp_modules(self, grouped, *args):
            return GroupedExperts if grouped else super().grouped_mlp_modules(grouped, *args)

    gpt_layer_specs.get_backend = lambda *args, **kwargs: Engine()
    transformer_block.LayerNormImpl = norm
    block_spec = vlm.block_spec

    def engine_spec(config, *rest):
        config.transformer_impl, config.moe_grouped_gemm = "transformer_engine", True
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


def test_grouped_experts_and_delta_nets_through_the_engines_spec(texts, oracle, tmp_path):  # noqa: F811
    model = write_variant(tmp_path / "model", "qwen3_5_moe_text", HEAVY)
    flags = flags_for(model, texts, tmp_path / "log", *RECOMPUTE, steps=2, video=False)
    run = train(1, flags, _with_engine_spec)
    assert run.values[0].count("grouped") == 4
    assert_same_training(run.steps, oracle(model, texts, steps=2, video=False).steps)
