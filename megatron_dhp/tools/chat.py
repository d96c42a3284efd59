"""Greedy answers from transformers' own model, to the very tokens and pixels that training gives it."""

import importlib.util
import inspect
import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from megatron_dhp.batch.sample import Sample
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.marked import pieces_of
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.models.adapter_export import PEFT_CONFIG, PEFT_WEIGHTS
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.export import SAMPLING_NOTE
from megatron_dhp.runtime.device import accelerator


class Question(NamedTuple):
    prompt: Sample  # all before the last answer; of plain text, its first half
    position: int  # of the answer's first token
    text: str  # of the prompt
    reference: str
    ends: set[int]  # the tokens that end an answer


def find_model(model: str, base: str | None) -> tuple[str, str | None]:
    """The model to load, and the folder of an adapter for it."""
    model = os.path.expanduser(model)
    if os.path.isfile(os.path.join(model, "latest_checkpointed_iteration.txt")):
        raise DHPError(f"{model} holds a run's checkpoints: give the folder that `megatron-dhp export` writes of them")
    if not os.path.isfile(config := os.path.join(model, PEFT_CONFIG)):
        if base:
            raise DHPError(f"--hf-model names an adapter's base, but {model} has no {PEFT_CONFIG}: drop the flag")
        return model, None
    settings = load_json(config)
    base = base or (settings.get("base_model_name_or_path") if isinstance(settings, dict) else None)
    if not base or not isinstance(base, str):
        raise DHPError(f"the adapter {model} does not name its base: give it as --hf-model")
    if not os.path.isfile(os.path.join(model, PEFT_WEIGHTS)):
        raise DHPError(f"the adapter {model} has no {PEFT_WEIGHTS}: export it again")
    if importlib.util.find_spec("peft") is None:
        raise DHPError("an adapter needs peft: pip install peft, or export the merged model")
    return os.path.expanduser(base), model


def trained_sampling(model: str) -> dict[str, float]:
    """The settings for images and videos that an export was trained with."""
    if not os.path.isfile(path := os.path.join(os.path.expanduser(model), SAMPLING_NOTE)):
        return {}
    note = load_json(path)
    try:
        return DataSettings(**note).sampling()
    except (TypeError, DHPError):
        raise DHPError(f"{path} does not hold the sampling flags of a run: export it again, or remove it") from None


def question_of(corpus: Corpus, index: int) -> Question:
    sample, tokenizer = corpus.sample(index), corpus.processor.tokenizer
    edges = np.flatnonzero(np.diff(sample.supervised, append=False)) + 1
    start, end = edges[-2:].tolist()
    if start == 1 and not sample.frames:
        start = (1 + end) // 2
    frames = tuple(frame for frame in sample.frames if frame.start < start)
    prompt = replace(
        sample,
        tokens=sample.tokens[:start],
        supervised=np.zeros(start, bool),
        positions=sample.positions[:, :start],
        frames=frames,
    )
    answer = sample.tokens[start:end].tolist()
    ends = {tokenizer.eos_token_id} | ({answer[-1]} & tokenizer.added_tokens_decoder.keys())
    pieces = pieces_of(prompt, corpus.processor)
    text = "".join(f"({piece.text})" if piece.kind == "features" else piece.text for piece in pieces)
    reference = _decoded(corpus, answer[:-1] if answer[-1] in ends else answer)
    return Question(prompt, int(sample.positions[0, start]), text, reference, ends)


class Answerer:
    def __init__(self, source: str, adapter: str | None) -> None:
        self._device = torch.device(accelerator())
        kind = type(ModelDescription.load(source).empty_model())
        try:
            dtype = torch.float32 if self._device.type == "cpu" else "auto"
            model, loading = kind.from_pretrained(source, dtype=dtype, use_safetensors=True, output_loading_info=True)
            if missing := sorted(loading["missing_keys"]):
                raise DHPError(f"it lacks {missing[0]}")
            if adapter:
                from peft import PeftModel

                model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
            self._model = model.to(self._device).eval()
        except Exception as error:  # transformers, safetensors and peft each have classes of their own
            raise DHPError(f"cannot load {adapter or source}: {' '.join(str(error).split())[:400]}") from error

    @torch.inference_mode()
    def answer(self, corpus: Corpus, index: int, question: Question, most_tokens: int) -> tuple[str, bool]:
        """The answer, and whether it came to its end.

        `generate` would work the positions out again, and those of some videos follow from their times.
        """
        processor, model, prompt = corpus.processor, self._model, question.prompt
        values = [
            processor.normalize(torch.from_numpy(pixels)[None], model.dtype, frame.video)
            for frame, pixels in zip(prompt.frames, corpus.decode(index, range(len(prompt.frames))), strict=True)
        ]
        positions = torch.from_numpy(prompt.positions)
        positions = positions[:, None] if len(positions) > 1 else positions
        inputs = {"input_ids": torch.from_numpy(prompt.tokens)[None], "position_ids": positions}
        inputs |= processor.model_inputs(prompt.frames, values)
        ends = question.ends | set(np.ravel(model.generation_config.eos_token_id).tolist())
        tokens: list[int] = []
        cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        cache = None
        while len(tokens) < most_tokens:
            inputs = {name: value.to(self._device) for name, value in inputs.items()}
            output = model(**inputs, **{cache_name: cache}, use_cache=True, logits_to_keep=1)
            token, cache = int(output.logits[0, -1].argmax()), getattr(output, cache_name)
            if token in ends:
                break
            position = torch.full_like(positions[..., :1], question.position + len(tokens))
            inputs = {"input_ids": torch.tensor([[token]]), "position_ids": position}
            tokens.append(token)
        return _decoded(corpus, tokens), len(tokens) < most_tokens


def _decoded(corpus: Corpus, tokens: list[int]) -> str:
    return corpus.processor.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
