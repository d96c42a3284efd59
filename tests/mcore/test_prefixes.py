"""Which models share prefixes, and what becomes of a loss on shared rows."""

import pytest
import torch

from megatron_dhp.errors import DHPError
from tests import ranks
from tests.mcore import small_models


def on_one_rank():
    from megatron_dhp.engine.step import _loss
    from megatron_dhp.mcore.prefixes import guard_shared_rows, why_not_shareable

    pool, experts = small_models.join(), dict(num_moe_experts=2, add_bias_linear=False)
    for reason, settings in {
        "dropout": dict(hidden_dropout=0.1),
        "sliding window": dict(window_size=(3, 0)),
        "balance loss": dict(**experts, moe_aux_loss_coeff=0.01),
        "z-loss": dict(**experts, moe_z_loss_coeff=0.01),
        "jitter": dict(**experts, moe_input_jitter_eps=0.01),
        "experts' bias": dict(**experts, moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid"),
    }.items():
        model = small_models.build(**settings)
        assert reason in why_not_shareable(model, [model])
    model = small_models.build(**experts)
    assert why_not_shareable(model, [model]) is None
    for module in (model.decoder.layers[1], model.decoder.layers[1].mlp):
        with module.register_forward_hook(lambda *unused: None):
            assert "a hook reads" in why_not_shareable(model, [model])

    with model.embedding.register_forward_hook(lambda *unused: None):
        assert "a hook reads" in why_not_shareable(model, [model])
    for module in (model, model.output_layer):
        with module.register_forward_hook(lambda *unused: None):
            assert why_not_shareable(model, [model]) is None
    for encoder in (torch.nn.Dropout2d(0.1), torch.nn.MultiheadAttention(4, 2, dropout=0.1)):
        assert "dropout" in why_not_shareable(model, [torch.nn.ModuleList([encoder, model])])

    guard_shared_rows([model])
    batch = small_models.micro_batch(pool, model, [0] * 6 + [1] * 3, samples=2, prefix=6)
    assert batch.pack.cu_seqlens_q.tolist() == [0, 9, 12], "a script finds each supervised row in its own sample"
    (small_models.forward(model, batch) * batch.loss_mask).sum().backward()
    with pytest.raises(DHPError, match=r"share-prefixes .* to off"):
        small_models.forward(model, batch, labels=None)[:, 5].sum().backward()

    def train_with_a_term_on_embeddings(weight):
        decay = sum(each.square().sum() for each in model.parameters())
        embedded = model.embedding(batch.tokens, batch.position_ids)
        term = weight * embedded.square().sum()
        losses = small_models.forward(model, batch, decoder_input=embedded)
        _loss(batch, lambda output: ((output * batch.loss_mask).sum() + term + decay, 6, {}), [], losses)[0].backward()

    train_with_a_term_on_embeddings(0)
    with pytest.raises(DHPError, match=r"a term on embeddings .*share-prefixes .* to off"):
        train_with_a_term_on_embeddings(0.1)


def test_models_that_count_rows_fall_back_and_a_loss_on_shared_rows_is_refused():
    ranks.run(on_one_rank, 1)
