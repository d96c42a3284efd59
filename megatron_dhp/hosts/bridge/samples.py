"""Finds the samples in the batches of Bridge's loaders: padded rows or packs, with or without Qwen3-VL's patches."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.rope import get_rope_index
from megatron.bridge.training.config import ConfigContainer, GPTDatasetConfig
from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params

from megatron_dhp.batch.sample import Frame
from megatron_dhp.data.loaders.adapters import LoadedSample, megatron_samples
from megatron_dhp.errors import DHPError

_BOUNDS = ("cu_seqlens_q_padded", "cu_seqlens_q", "cu_seqlens")  # the first that a batch has gives physical offsets
_AXES = ("time", "height", "width")
_MEDIA = (
    ("pixel_values", "image_grid_thw", "image_token_id"),
    ("pixel_values_videos", "video_grid_thw", "video_token_id"),
)


class BridgeSamples:
    """An `Adapter`. `vision` says that the model is Qwen3-VL."""

    def __init__(self, config: ConfigContainer, *, vision: bool) -> None:
        self._model, self._vision = config.model, vision
        self._reads_mask = not getattr(config.dataset, "skip_getting_attention_mask_from_dataset", True)
        # Pretraining data is meant to fill its rows.
        self._cut_at = (
            None if isinstance(config.dataset, GPTDatasetConfig) else getattr(config.dataset, "seq_length", None)
        )
        self._cut = 0

    def __call__(self, item: object) -> Iterator[LoadedSample]:
        if not isinstance(item, Mapping):
            yield from megatron_samples(item)
            return
        rows = {name: item.get(name) for name in ("labels", "loss_mask")}
        rows["tokens"] = item["tokens"] if item.get("tokens") is not None else item.get("input_ids")
        if missing := [name for name, column in rows.items() if column is None]:
            raise DHPError(
                f"the loader's batch has the keys {', '.join(map(str, item))}, but no {missing[0]}: pass enable() an "
                "adapter that turns its items into samples."
            )
        if bounds := [item[name] for name in _BOUNDS if item.get(name) is not None]:
            rows["cu_seqlens"] = bounds[0]
        if self._reads_mask and np.ndim(item.get("attention_mask", 0)) == 4:
            rows["attention_mask"] = item["attention_mask"]
        media = item["visual_inputs"].normalized_for_model() if item.get("visual_inputs") is not None else {}
        if stray := [key for key in item if key.startswith("pixel_values") and item[key] is not None]:
            raise DHPError(
                f"the loader's batch has {stray[0]} outside visual_inputs, where Bridge's steps look for it."
            )
        if media and not self._vision:
            raise DHPError("the loader's batch has visual_inputs, but the model is not Qwen3-VL: use text data.")
        text = {**rows, "position_ids": item.get("position_ids")}
        for sample in self._with_frames(item, rows, media) if self._vision else megatron_samples(text):
            self._count_if_cut(sample)
            yield sample

    def _with_frames(
        self, item: Mapping[str, Any], rows: dict[str, Any], media: Mapping[str, Any]
    ) -> Iterator[LoadedSample]:
        """Each token carries its frame's number and its positions through the cutting of the batch."""
        tokens, merged = rows["tokens"], self._model.spatial_merge_size**2
        frame_of = torch.full_like(tokens, -1)
        grids: list[tuple[int, int, int]] = []
        pixels: list[torch.Tensor] = []
        for values, grid, token in _MEDIA:
            sizes = [(1, h, w) for t, h, w in (media[grid].tolist() if values in media else ()) for _ in range(t)]
            counts = torch.tensor([h * w // merged for _, h, w in sizes], dtype=torch.long)
            places = tokens == getattr(self._model, token)
            if sizes and places.sum() != counts.sum():
                raise DHPError(
                    f"a batch has {int(places.sum())} tokens for {values}, whose frames need {int(counts.sum())}. The "
                    f"loader has probably cut a sample at dataset.seq_length ({self._cut_at}): raise it, and "
                    "model.seq_length; no padding is trained on."
                )
            if sizes:
                frame_of[places] = torch.repeat_interleave(counts).to(tokens.dtype) + len(grids)
                # The tower would cast them itself; here it halves what is sent.
                pixels += media[values].to(self._model.params_dtype).split([h * w for _, h, w in sizes])
                grids += sizes
        positions = dict(zip(_AXES, self._positions(item, tokens, media), strict=True))
        for sample in megatron_samples({**rows, **positions, "frame": frame_of}):
            columns = dict(sample.columns)
            columns["position_ids"] = np.stack([columns.pop(axis) for axis in _AXES])
            numbers, starts = np.unique(columns.pop("frame"), return_index=True)
            found = sorted((start, n) for start, n in zip(starts.tolist(), numbers.tolist(), strict=True) if n >= 0)
            frames = [Frame(start, len(pixels[n]) // merged, len(pixels[n]), grids[n]) for start, n in found]
            yield LoadedSample(columns, frames, [pixels[n] for _, n in found], continues=sample.continues)

    def _positions(self, item: Mapping[str, Any], tokens: torch.Tensor, media: Mapping[str, Any]) -> torch.Tensor:
        """[3, batch, tokens], as Bridge's own forward would find them."""
        if np.ndim(item.get("position_ids", 0)) == 3 and len(item["position_ids"]) == 3:
            return item["position_ids"]
        model = self._model
        return get_rope_index(
            model.spatial_merge_size,
            model.image_token_id,
            model.video_token_id,
            model.vision_start_token_id,
            tokens,
            image_grid_thw=media.get("image_grid_thw"),
            video_grid_thw=media.get("video_grid_thw"),
            packed_seq_params=get_packed_seq_params(item) if item.get("cu_seqlens_q") is not None else None,
        )[0]

    def _count_if_cut(self, sample: LoadedSample) -> None:
        if self._cut_at is not None and sample.size.tokens >= self._cut_at - 1:
            self._cut += 1
            if self._cut.bit_count() == 1:
                print(
                    f"[dhp] {self._cut} sample(s) on this rank so far reach dataset.seq_length ({self._cut_at}), where "
                    "Bridge's loader cuts them: raise it and model.seq_length; no padding is trained on",
                    flush=True,
                )
