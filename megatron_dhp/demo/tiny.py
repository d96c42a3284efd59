"""Writes a tiny Hugging Face checkpoint of any registered family, with no download."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_dhp import registry
from megatron_dhp.demo.clips import WORDS
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, read_text
from megatron_dhp.models.tiny import TinyModel
from megatron_dhp.outputs import OutputKind, check_output, write_output

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MOST_TOKENIZER_BYTES = 2**16


def write_tiny_model(
    folder: FilePath,
    family: str = "qwen3_vl",
    *,
    weights: bool = False,
    seed: int = 0,
    tied_embeddings: bool = False,
) -> Path:
    """Write the config, tokenizer, chat template and processor settings; with `weights`, random weights too.

    `family` is a model type, as in config.json.
    """
    paths = {model_type: one.tiny for model_type, one in registry.families().items() if one.tiny}
    if family not in paths:
        raise DHPError(f"there is no tiny model of the type {family!r}: use one of {', '.join(paths)}")
    tiny: TinyModel = registry.load(paths[family])(family)
    has_tower = registry.families()[family].tower is not None
    tokenizer = _tokenizer(tiny.special_tokens)

    def ids(tokens: Mapping[str, object]) -> dict[str, int | None]:
        return {key: tokenizer.token_to_id(str(token)) for key, token in tokens.items()}

    tied = {"tie_word_embeddings": tied_embeddings}
    decoder_ids = ids({"eos_token_id": tiny.tokenizer_config["eos_token"], **tiny.decoder_token_ids})
    decoder = {**tiny.decoder, **decoder_ids, **tied}
    config = {**tiny.config, **({"text_config": decoder} if has_tower else decoder), **ids(tiny.token_ids), **tied}
    documents = {
        "config.json": {**config, "model_type": family, "dtype": "float32"},
        "tokenizer_config.json": {**tiny.tokenizer_config, "model_max_length": decoder["max_position_embeddings"]},
        **tiny.processor_files,
    }
    texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
    # The folder is known as ours by its tokenizer, so that is written first.
    texts = {"tokenizer.json": tokenizer.to_str(), **texts, "chat_template.jinja": tiny.chat_template}
    was_tiny = _holds_tiny_model(Path(folder))
    kind = OutputKind("a file of a tiny model", lambda _: was_tiny)
    for name in [*texts, *(("model.safetensors", "generation_config.json") if weights else ())]:
        check_output(Path(folder, name), kind)
    for name, text in texts.items():
        with write_output(Path(folder, name), kind) as file:
            file.write(text)
    if weights:
        _write_weights(Path(folder), has_tower, seed, tiny.weight_ranges)
    return Path(folder)


def _holds_tiny_model(folder: Path) -> bool:
    with suppress(DHPError):
        text = read_text(folder / "tokenizer.json", _MOST_TOKENIZER_BYTES)
        return all(f'"Ġ{word}"' in text for word in WORDS)
    return False


def _tokenizer(special: Sequence[str]) -> "Tokenizer":
    """Every byte is a token, and so are the words of the demo's captions."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {symbol: number for number, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    # Words after a space come first, or the merges of a bare word would take them apart.
    for word in [*(f"Ġ{word}" for word in (*WORDS, "seconds")), "user", "assistant", "Frame", "ĊĊ"]:
        for length in range(2, len(word) + 1):
            if word[:length] not in vocabulary:
                vocabulary[word[:length]] = len(vocabulary)
                merges.append((word[: length - 1], word[length - 1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def _write_weights(folder: Path, has_tower: bool, seed: int, ranges: Mapping[str, tuple[float, float]]) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        auto_model = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        model = auto_model.from_config(AutoConfig.from_pretrained(folder))
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if bounds := ranges.get(name.rpartition(".")[2]):
                    parameter.uniform_(*bounds)
                # Biases and norms start out all alike, which would hide a mix-up of them from a test.
                if parameter.min() == parameter.max():
                    parameter.add_(0.02 * torch.randn_like(parameter))
    model.save_pretrained(folder)
