"""Batches in the forms that verl's trainers send, and what transformers makes of them."""

import torch
import transformers
from torch.nn.functional import pad
from verl.utils import tensordict_utils

PROMPTS, RESPONSES = (40, 40, 40, 3, 9, 1), (5, 12, 1, 30, 2, 7)  # the first three answer one prompt
TEMPERATURE = 0.7


def rollouts(config=None):
    """With a vision model's `config`, the shared prompt has a clip and an image, and another has an image."""
    chance, samples = torch.Generator().manual_seed(0), []
    for number, (length, answer) in enumerate(zip(PROMPTS, RESPONSES, strict=True)):
        if number not in (1, 2):
            prompt, media = torch.randint(200, (length,), generator=chance), {}
            if config is not None and length > 5:
                prompt, media = with_media(config, prompt, chance)
        sample = {name: torch.randn(answer, generator=chance) for name in ("advantages", "values", "returns")}
        sample |= {name: torch.randn(answer, generator=chance) * 0.5 - 6 for name in ("old_log_probs", "ref_log_prob")}
        mask = torch.arange(answer) % 5 != 3 if number != 4 else torch.zeros(answer)  # a tool's tokens; verl's filler
        responses = torch.randint(200, (answer,), generator=chance)
        samples.append(sample | dict(prompts=prompt, responses=responses, response_mask=mask.long(), media=media))
    return samples


def with_media(config, prompt, chance):
    start, end = config.vision_start_token_id, config.vision_end_token_id
    width = 3 * config.vision_config.temporal_patch_size * config.vision_config.patch_size**2
    tokens = [7, start, *[config.image_token_id] * 2, end]
    media = {"pixel_values": torch.randn(8, width, generator=chance), "image_grid_thw": torch.tensor([[1, 4, 2]])}
    if len(prompt) > 32:
        tokens = [8, start, *[config.video_token_id] * 6, end] * 3 + tokens
        media |= {"pixel_values_videos": torch.randn(72, width, generator=chance)}
        media |= {"video_grid_thw": torch.tensor([[3, 4, 6]])}
    return torch.cat([torch.tensor(tokens), prompt[len(tokens) :]]), media


def batch(samples, form="nested", replica=0, replicas=1, **meta):
    """A replica's share: "nested" or "padded" as the two PPO trainers have it, or as the "sft" trainer has."""
    own = samples[replica::replicas]
    rows = {name: [sample[name] for sample in own] for name in own[0] if name != "media"}
    whole = [torch.cat(pair) for pair in zip(rows["prompts"], rows["responses"], strict=True)]
    if form == "sft":
        rows = {"loss_mask": [pad(s["response_mask"], (len(s["prompts"]), 0)) for s in own]}
    if form == "padded":
        widths = dict.fromkeys(rows, max(RESPONSES) + 2) | {"prompts": max(PROMPTS)}

        def padded(name, row):
            return pad(row, (widths[name] - len(row), 0) if name == "prompts" else (0, widths[name] - len(row)))

        fields = {name: torch.stack([padded(name, row) for row in each]) for name, each in rows.items()}
        masks = [[padded(name, torch.ones_like(s[name])) for name in ("prompts", "responses")] for s in own]
        fields["attention_mask"] = torch.stack([torch.cat(pair) for pair in masks])
    else:
        fields = {name: torch.nested.as_nested_tensor(each, layout=torch.jagged) for name, each in rows.items()}
    fields.setdefault("loss_mask", fields.get("response_mask"))
    fields["input_ids"] = torch.nested.as_nested_tensor(whole, layout=torch.jagged)
    fields["multi_modal_inputs"] = [sample["media"] for sample in own]
    meta = {"temperature": TEMPERATURE, "global_batch_size": len(samples), **meta}
    return tensordict_utils.get_tensordict(fields, meta)


def by_transformers(folder, samples, value_head):
    """Each response's outputs, and the gradient norm of the supervised loss, from a vision-language checkpoint."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    found, total = {"log_probs": [], "entropy": [], "values": []}, 0
    for sample in samples:
        tokens, rows = torch.cat([sample["prompts"], sample["responses"]])[None], slice(len(sample["prompts"]) - 1, -1)
        kinds = (tokens == model.config.image_token_id) + 2 * (tokens == model.config.video_token_id)
        hidden = model.model(input_ids=tokens, mm_token_type_ids=kinds, **sample["media"]).last_hidden_state[0, rows]
        words = torch.distributions.Categorical(logits=model.lm_head(hidden) / TEMPERATURE)
        for name, values in zip(
            found, (words.log_prob(sample["responses"]), words.entropy(), hidden @ value_head), strict=True
        ):
            found[name].append(values.tolist())
        total = total - (words.log_prob(sample["responses"]) * sample["response_mask"]).sum()
    (total / sum(sample["response_mask"].sum() for sample in samples)).backward()
    return found | {"grad_norm": sum(p.grad.double().square().sum() for p in model.parameters()).sqrt().item()}
