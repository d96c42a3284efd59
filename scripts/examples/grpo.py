"""GRPO in a loop of one's own: teaches a small model to answer a sum with the number alone.

    torchrun --nproc-per-node 2 scripts/examples/grpo.py

Each rank samples answers with its own copy of transformers' model. DHP scores and trains them over all ranks.
"""

import argparse
import logging
import random
import re

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from megatron_dhp import api

ANSWERS, LONGEST, CLIP, KL_WEIGHT, UPDATES = 8, 12, 0.2, 0.01, 2


def reward(text: str, tokens: int, total: int) -> float:
    """Half for the right number, and half for brevity."""
    is_right = re.findall(r"\d+", text)[-1:] == [str(total)]
    return (is_right + 1 - tokens / LONGEST) / 2


def roll_out(sampler, tokenizer, chance: random.Random) -> list[api.Sample]:
    """A group of answers to one question, each with its reward and its advantage over the others."""
    left, right = chance.randint(1, 9), chance.randint(1, 9)
    chat = [{"role": "user", "content": f"What is {left} + {right}?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(sampler.device)
    prompt, end = inputs["input_ids"][0].tolist(), tokenizer.eos_token_id
    drawn = sampler.generate(**inputs, num_return_sequences=ANSWERS)[:, len(prompt) :].tolist()
    answers = [row[: row.index(end) + 1] if end in row else row for row in drawn]
    rewards = torch.tensor([reward(tokenizer.decode(answer), len(answer), left + right) for answer in answers])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return [
        api.Sample.of(prompt, answer, reward=earned, advantage=advantage)
        for answer, earned, advantage in zip(answers, rewards, advantages, strict=True)
    ]


def grpo_loss(answer: api.TokenValues) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Of one whole answer, wherever its tokens were computed."""
    ratio, advantage = (answer.log_probs - answer["old"]).exp(), answer["advantage"]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    gap = answer["reference"] - answer.log_probs
    divergence = gap.exp() - gap - 1
    return (KL_WEIGHT * divergence - gain).mean(), {"reward": answer["reward"], "kl": divergence.mean()}


def train(job: api.Job, model: str, steps: int, learning_rate: float) -> None:
    chunks = job.load(model)
    dtype = chunks[0].config.params_dtype
    settings = OptimizerConfig(lr=learning_rate, weight_decay=0, bf16=dtype == torch.bfloat16, params_dtype=dtype)
    optimizer = get_megatron_optimizer(settings, chunks)
    frozen = job.load(model, trainable=False)
    tokenizer = AutoTokenizer.from_pretrained(model)
    sampler = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(job.device)
    end = tokenizer.eos_token_id
    sampler.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=LONGEST, eos_token_id=end, pad_token_id=end, use_cache=True
    )
    policy, reference = job.plan(chunks, optimizer), job.plan(frozen)  # last, as budgets come from free memory

    chance = random.Random(job.rank)
    torch.manual_seed(job.rank)
    for step in range(1, steps + 1):
        samples = [sample for _ in range(UPDATES) for sample in roll_out(sampler, tokenizer, chance)]
        samples = [
            sample.with_columns(old=old.log_probs, reference=start.log_probs)
            for sample, old, start in zip(samples, policy.score(samples), reference.score(samples), strict=True)
        ]
        reports = []
        for first in range(0, len(samples), ANSWERS):
            reports.append(policy.train(samples[first : first + ANSWERS], grpo_loss, divide_by="entries").metrics)
            optimizer.step()
        sampler.load_state_dict(dict(policy.hf_weights()))
        if job.rank == 0:
            earned, divergence = (sum(report[name] for report in reports) / UPDATES for name in ("reward", "kl"))
            print(f"step {step} | reward {earned:.3f} | KL {divergence:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()
    logging.disable(logging.INFO)  # Megatron would list every parameter
    with api.Job() as job:
        train(job, options.model, options.steps, options.lr)
