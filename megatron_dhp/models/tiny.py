"""How a family describes its tiny checkpoint, which the demo and the tests train with no download."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

Document = Mapping[str, object]

HIDDEN_SIZE = 64
DECODER: Document = {
    "vocab_size": 512,  # with room to spare, and divisible by any tensor-parallel size that the heads allow
    "num_hidden_layers": 4,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
EXPERTS: Document = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,  # so that no matrix is square, which would hide a transposition
    "router_aux_loss_coef": 0.001,
}

CHATML_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHATML_TOKENIZER: Document = {
    "tokenizer_class": "Qwen2Tokenizer",
    "eos_token": "<|im_end|>",
    "pad_token": "<|endoftext|>",
    "unk_token": None,
}
_CHATML = """\
{%- set marks = MARKS -%}
{%- if tools -%}{{- "<|im_start|>tools\\n" ~ tools | tojson ~ "<|im_end|>\\n" -}}{%- endif -%}
{%- for turn in messages -%}
    {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
    {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
        {{- part.text if part.type == "text" else marks[part.type] -}}
    {%- endfor -%}
    {%- for call in turn.tool_calls -%}
        {{- "<tool_call>" ~ (call.function or call) | tojson ~ "</tool_call>" -}}
    {%- endfor -%}
    {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\\n" if add_generation_prompt else "" -}}
"""


def chatml_template(**marks: str) -> str:
    """A ChatML template that writes these marks for an `image` and a `video`."""
    return _CHATML.replace("MARKS", json.dumps(marks))


@dataclass(frozen=True, kw_only=True)
class TinyModel:
    """The writer adds the model type, the tokenizer's vocabulary, the ids of tokens, and the weights."""

    decoder: Document  # the language model's config
    config: Document = field(default_factory=dict)  # the rest of config.json
    special_tokens: tuple[str, ...] = CHATML_TOKENS
    decoder_token_ids: Mapping[str, str] = field(default_factory=dict)  # a key, and the token whose id it holds
    token_ids: Mapping[str, str] = field(default_factory=dict)  # likewise, outside the language model's config
    tokenizer_config: Document = field(default_factory=lambda: CHATML_TOKENIZER)
    chat_template: str = chatml_template()
    processor_files: Mapping[str, Document] = field(default_factory=dict)
    # By the end of a parameter's name: where to draw it from, evenly, in place of transformers' initial values.
    weight_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
