"""Megatron's `GPTModel`, behind a vision tower if the family has one, on one rank's share of a pack."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.batch.routing import FrameRoute
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.balance import BalanceLoss
from megatron_dhp.mcore.features import place_features
from megatron_dhp.models.decoder import block_spec
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.tower import Normalize, Tuning, VisionTower
from megatron_dhp.planner import ModelShape
from megatron_dhp.runtime.device import upload

_LayerOutput = tuple[Tensor, Tensor | None]  # hidden states, and the deepstack levels that are yet to be added


class VisionLanguageModel(GPTModel):
    """One pipeline stage of any family's model.

    Deepstack features ride in the layers' `context` argument, which Megatron's recompute carries as an input.
    Levels that are meant for a later pipeline stage follow the hidden states there, as further rows.
    """

    def __init__(
        self,
        config: TransformerConfig,
        description: ModelDescription,
        normalize: Normalize,
        *,
        padded_vocab_size: int,
        tuning: Tuning,
        planning_shape: ModelShape,
        balance_weight: float = 0.0,
        vp_stage: int | None = None,
        **placement: object,
    ) -> None:
        frequencies, amplitude = description.rotary_frequencies()
        turns_all = description.rotary_width == description.head_dim
        if amplitude != 1 and turns_all:  # YaRN lengthens the rotated queries and keys, which comes to the same
            config.softmax_scale = amplitude**2 / description.head_dim**0.5
        super().__init__(
            config,
            block_spec(config, description, vp_stage),
            padded_vocab_size,
            description.text.max_position_embeddings,
            share_embeddings_and_output_weights=description.tied,
            position_embedding_type="none",
            vp_stage=vp_stage,
            **placement,
        )
        self.description, self.planning_shape, self._balance_weight = description, planning_shape, balance_weight
        self.levels = description.encoder.deepstack_levels if description.encoder else 0
        self.requires_grad_(not tuning.freeze_language)
        for layer in self.decoder.layers:
            if layer.layer_number <= self.levels:
                layer.register_forward_hook(_add_deepstack)
            if amplitude != 1 and not turns_all and layer.layer_number - 1 not in description.delta_layers:
                lengthen = partial(_lengthen_queries, description.rotary_width, amplitude**2)
                layer.self_attention.core_attention.register_forward_pre_hook(lengthen)
        self._received: Tensor | None = None
        # Not buffers, which Megatron would cast to 16 bits.
        self._frequencies, self._axes = frequencies, torch.from_numpy(description.rotary_axes())
        if self.pre_process and description.tower and description.encoder:
            self._add_tower(description.tower(description.config, description.encoder, normalize), tuning)

    def _add_tower(self, tower: VisionTower, tuning: Tuning) -> None:
        tower.tune(tuning)
        # Each TP rank encodes other frames, so its gradients are partial. All supported versions of Megatron can
        # average over TP, and `_encode` scales to make that a sum.
        for parameter in tower.parameters():
            parameter.average_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        # First among the modules, since Megatron gathers parameter buckets in the order of their registration.
        self._modules = {"tower": tower.to(self.config.params_dtype), **self._modules}  # type: ignore[has-type]

    def set_input_tensor(self, input_tensor: Tensor | list[Tensor | None] | None) -> None:
        self._received = input_tensor[0] if isinstance(input_tensor, list) else input_tensor

    def balance_loss(self, pack: PlannedPack) -> BalanceLoss | None:
        """A new one for this pack, if the model trains with one. The last stage's caller must settle it."""
        if not (self.training and self._balance_weight) or pack.sequences is None:
            return None
        return BalanceLoss(
            self._balance_weight,
            layers=len(self.description.sparse_layers),
            experts=self.config.num_moe_experts,
            of_row=pack.sequences.of_row,
            tokens=pack.sequences.tokens,
        )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        *,
        packed_seq_params: PlannedPack,
        labels: Tensor | None = None,
        route: FrameRoute | None = None,
        pixels: Sequence[Pixels] = (),
        always_encode: bool = False,
        balance: BalanceLoss | None = None,
    ) -> Tensor:
        """Tokens and labels are [1, rows], positions [axes, rows]. The last stage returns each row's loss.

        With `always_encode` a trainable tower runs even without frames, as overlapped collectives need.
        """
        hidden: Tensor | None
        if self.pre_process:
            hidden, deepstack = self._embed(input_ids, route, pixels, packed_seq_params, always_encode)
        else:
            hidden, deepstack = self._unpack_received(input_ids.shape[1], balance)
        layers = len(self.decoder.layers)
        output = super().forward(
            input_ids,
            None,
            None,
            decoder_input=hidden,
            labels=labels,
            packed_seq_params=replace(packed_seq_params, angles=self._angles(position_ids), balance=balance),
            extra_block_kwargs={"context": deepstack if deepstack is None else deepstack[:layers]},
        )
        if self.post_process:
            return output
        if deepstack is not None and len(deepstack) > layers:
            output = torch.cat([output, deepstack[layers:].flatten(0, 1)])
        return balance.hand_on(output) if balance else output

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor, **options: object) -> Tensor:
        """Each row's loss. The rows that pad the vocabulary for TP are no words, and take no probability."""
        words = self.description.text.vocab_size - self.pg_collection.tp.rank() * logits.shape[-1]
        # In place, to need no copy. Autograd need not know: a logit without probability has no gradient.
        logits.data[..., max(words, 0) :] = torch.finfo(logits.dtype).min / 2
        return super().compute_language_model_loss(labels, logits, **options)

    def _embed(
        self, tokens: Tensor, route: FrameRoute | None, pixels: Sequence[Pixels], pack: PlannedPack, always_encode: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Hidden states [rows, 1, hidden] and deepstack features [levels, rows, 1, hidden], both cut as TP wants."""
        if self.description.encoder is None:
            return self._embed_words(tokens), None
        features, hidden = self._encode(pixels, pack, tokens.device, always_encode), self._embed_words(tokens)
        if route is None:
            return hidden + features.sum(), None  # nothing, but it brings the tower and the loss into one graph
        features = place_features(features, route, pack.cp_group)
        is_vision, tp = route.is_vision, self.pg_collection.tp
        if self.config.sequence_parallel:
            features = tensor_parallel.reduce_scatter_to_sequence_parallel_region(features, tp)
            is_vision = np.split(is_vision, tp.size())[tp.rank()]
        elif tp.size() > 1:
            features = tensor_parallel.reduce_from_tensor_model_parallel_region(features, tp)
        hidden = torch.where(upload(is_vision, hidden.device)[:, None, None], features[:, :1], hidden)
        return hidden, features[:, 1:].transpose(0, 1).unsqueeze(2) if self.levels else None

    def _embed_words(self, tokens: Tensor) -> Tensor:
        """As in transformers, looking up the padding token gives no gradient. It is often the end of a turn too."""
        hidden = self.embedding(input_ids=tokens, position_ids=None)
        if (padding_token := self.description.padding_token) is None:
            return hidden
        rows, tp = tokens[0], self.pg_collection.tp
        if self.config.sequence_parallel:
            rows = rows.chunk(tp.size())[tp.rank()]
        return torch.where((rows == padding_token)[:, None, None], hidden.detach(), hidden)

    def _encode(self, pixels: Sequence[Pixels], pack: PlannedPack, device: torch.device, always: bool) -> Tensor:
        tower = self.tower
        if pixels:
            features = tower.encode(
                [Pixels(upload(frames.numpy(), device), video) for frames, video in pixels], pack.kernel
            )
        elif always and tower.trainable and self.training:
            blank = torch.zeros(1, *tower.smallest_frame(), 3, dtype=torch.uint8, device=device)
            features = tower.encode([Pixels(blank, False)], pack.kernel)[:0]
        else:  # a rank that encodes nothing still sends gradients back
            shape = (0, 1 + self.levels, self.config.hidden_size)
            features = torch.zeros(shape, dtype=tower.dtype, device=device, requires_grad=tower.trainable)
        if features.requires_grad and (tp_size := self.pg_collection.tp.size()) > 1:
            features.register_hook(lambda grad: grad * tp_size)
        return features

    def _unpack_received(self, rows: int, balance: BalanceLoss | None) -> tuple[None, Tensor | None]:
        received, self._received = self._received, None
        if received is None:
            raise RuntimeError("a later pipeline stage was run before set_input_tensor")
        received = balance.take_from(received) if balance else received
        rows //= self.pg_collection.tp.size() if self.config.sequence_parallel else 1
        if len(received) == rows:
            self.decoder.set_input_tensor(received)
            return None, None
        self.decoder.set_input_tensor(received[:rows])
        return None, received[rows:].unflatten(0, (-1, rows))

    def _angles(self, positions: Tensor) -> Tensor:
        self._frequencies, self._axes = self._frequencies.to(positions.device), self._axes.to(positions.device)
        angles = positions.expand(3, -1)[self._axes].T.float() * self._frequencies
        return torch.cat([angles, angles], dim=-1)[:, None, None]


def _lengthen_queries(width: int, factor: float, core: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """YaRN lengthens the rotated channels alone. The queries take the keys' factor too."""
    queries, *others = args
    return torch.cat([queries[..., :width] * factor, queries[..., width:]], dim=-1), *others


def _add_deepstack(layer: nn.Module, args: object, output: _LayerOutput) -> _LayerOutput | None:
    hidden, levels = output
    if levels is None:
        return None
    return hidden + levels[0], levels[1:] if len(levels) > 1 else None
