"""A script on conversations of which many have the same prompt. It knows nothing of DHP."""

import numpy as np

from tests.hosts.megatron_lm import pretrain_gpt

PROMPT = 50


def conversations(seed):
    random = np.random.default_rng(seed)
    prompts = random.integers(2, 62, (2, PROMPT))
    for item in range(pretrain_gpt.ITEMS):
        tokens = np.append(prompts[item % 2], random.integers(2, 62, 3 + item % 7))
        yield [{"role": "system", "content": tokens}]


def tokenize_conversation(words, conversation, **unused):
    tokens = conversation[0]["content"]
    return tokens, np.where(np.arange(len(tokens)) < PROMPT, pretrain_gpt.IGNORED, tokens)


if __name__ == "__main__":
    pretrain_gpt.conversations, pretrain_gpt.Words.tokenize_conversation = conversations, tokenize_conversation
    pretrain_gpt.main()
