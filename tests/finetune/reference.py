"""The oracle: transformers' own model, one whole sample at a time, under torch's Adam. No Megatron, no plan."""

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from tests.finetune.jobs import ADAM_EPSILON, BATCH, LEARNING_RATE, MOST_FRAMES, SEED, STEPS


def load_model(folder):
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    return (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder, dtype=torch.float32)


def corpus_of(folder, manifest, video=True):
    settings = DataSettings(video_max_frames=MOST_FRAMES if video else None)
    return open_corpus([(None, str(manifest))], load_processor(str(folder), settings), settings, progress=False)


def model_inputs(corpus, index, config):
    """The data tests hold tokens and pixels to transformers' processor. Positions are left to the model."""
    sample = corpus.sample(index)
    tokens = torch.from_numpy(sample.tokens)[None]
    inputs = {"input_ids": tokens, "labels": tokens.masked_fill(~torch.from_numpy(sample.supervised), -100)}
    pixels = [
        corpus.processor.normalize(torch.from_numpy(picture)[None], torch.float32, frame.video)
        for frame, picture in zip(sample.frames, corpus.decode(index, range(len(sample.frames))), strict=True)
    ]
    if config.model_type in ("idefics3", "smolvlm"):
        return inputs | ({"pixel_values": torch.cat(pixels)[None]} if pixels else {})
    if not config.model_type.startswith("qwen") or not hasattr(config, "vision_config"):
        return inputs | ({"pixel_values": torch.cat(pixels)} if pixels else {})
    inputs["mm_token_type_ids"] = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    if config.model_type == "qwen2_5_vl":  # its own need the videos' rates; test_qwen2_5_vl.py holds ours to them
        inputs["position_ids"] = torch.from_numpy(sample.positions)[:, None]
    patch = config.vision_config.patch_size
    for video, names in enumerate([("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]):
        own = [(frame, rows) for frame, rows in zip(sample.frames, pixels, strict=True) if frame.video == video]
        if own:
            inputs[names[0]] = torch.cat([rows for _, rows in own])
            inputs[names[1]] = torch.tensor([(1, f.shape[1] // patch, f.shape[2] // patch) for f, _ in own])
    return inputs


def train_reference(
    folder, manifest, *, steps=STEPS, frozen=(), batches=None, without_loss=(), video=True, adapt=None, rate_of=None
):
    """Each step's loss, gradient norm and token count, for the first step every gradient, for the last the weights.

    `frozen` are parts of parameter names. `batches` gives each step's (start, count) in the stream of samples.
    `adapt` changes the model in place. `rate_of` gives the learning rate of a parameter's name.
    """
    model = load_model(folder).train()
    balance_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    if adapt:
        adapt(model)
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": [p], "lr": rate_of(name) if rate_of else LEARNING_RATE} for name, p in learning.items()]
    optimizer = torch.optim.Adam(groups, eps=ADAM_EPSILON)
    corpus, results = corpus_of(folder, manifest, video), []
    for start, count in batches or [(step * BATCH, BATCH) for step in range(steps)]:
        indices = corpus.order(start, count, SEED).tolist()
        samples = [model_inputs(corpus, index, model.config) for index in indices if index not in without_loss]
        targets = sum(int((inputs["labels"][0, 1:] != -100).sum()) for inputs in samples)
        for parameter in learning.values():
            parameter.grad = torch.zeros_like(parameter)
        total = balance = 0.0
        for inputs in samples:
            labels = inputs.pop("labels")  # not the model's own loss: some releases ignore num_items_in_batch
            outputs = model(**inputs, **({"output_router_logits": True} if balance_weight else {}))
            loss = cross_entropy(outputs.logits[0, :-1], labels[0, 1:], reduction="sum") / targets
            total += loss.item()
            if balance_weight:  # like its mean cross-entropy, a sample's counts by its share of the targets
                share = outputs.aux_loss * (labels[0, 1:] != -100).sum() / targets
                loss, balance = loss + balance_weight * share, balance + share.item()
            if loss.requires_grad:  # not so for text alone under a frozen language model
                loss.backward()
        results.append({"loss": total, "balance": balance, "lengths": corpus.sizes(indices)[:, 0].tolist()})
        if len(results) == 1:
            results[0]["gradients"] = {name.removeprefix("model."): p.grad.clone() for name, p in learning.items()}
        results[-1]["grad_norm"] = torch.nn.utils.clip_grad_norm_(learning.values(), 1.0).item()
        optimizer.step()
    results[-1]["weights"] = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return results
