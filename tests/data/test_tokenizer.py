"""The index finds supervised tokens by their bytes, and training by the tokenizer's offsets."""

import random

from megatron_dhp.data.processors.tokenizer import Tokenizer
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.hf_checkpoint import open_checkpoint

PIECES = (
    "user",
    " assistant",
    "assist",
    " ",
    "\n",
    "\n\n",
    "é",
    "e\u0301",
    "猫",
    "🙂",
    "<|im_end|>",
    "\ufdd0\ufdd1",
    "",
)


def test_both_mark_the_same_tokens(tmp_path):
    tokenizer, chance = Tokenizer(open_checkpoint(write_tiny_model(tmp_path, "qwen3"))), random.Random(0)
    texts = [
        ["".join(chance.choices(PIECES, k=chance.randint(0, 3))) for _ in range(chance.randint(2, 7))]
        for _ in range(500)
    ]
    for text, (ids, runs) in zip(texts, tokenizer.encode_all(texts), strict=True):
        expected, marks = tokenizer.encode(text)
        assert ids == expected.tolist() and [n for run in runs for n in run] == marks.nonzero()[0].tolist(), text
