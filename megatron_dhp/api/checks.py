"""Mistakes of a loop that Megatron would pass over, or meet on one rank alone."""

import torch

from megatron_dhp.api.samples import Sample
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import HostModel
from megatron_dhp.errors import DHPError
from megatron_dhp.models.description import ModelDescription


def require_same_options(job: Communicators, **options: object) -> None:
    """Ranks with other options would make other plans."""
    found = job.gather(options)
    for rank, given in enumerate(found):
        for name, value in given.items():
            if value != found[0][name]:
                raise DHPError(
                    f"plan() got {name}={found[0][name]!r} on rank 0 and {value!r} on rank {rank}: give all the same."
                )


def require_matching_optimizer(model: HostModel, name: str) -> None:
    """For a model that is about to train."""
    config, shards = model.config, model.ddp_config is not None and model.ddp_config.use_distributed_optimizer
    if model.optimizer is None:
        if shards or (config.fp16 and config.grad_scale_func is None):
            needs = "has its gradients in shards" if shards else "is in fp16, whose loss the optimizer scales"
            raise DHPError(f"{name} {needs}: give its optimizer to plan().")
        return
    settings = model.optimizer.config
    is_sharded = settings.use_distributed_optimizer or getattr(settings, "use_layer_wise_distributed_optimizer", False)
    wanted = {
        "use_distributed_optimizer": shards and not is_sharded,
        "bf16": config.bf16 and not settings.bf16,
        "fp16": config.fp16 and not settings.fp16,
    }
    if missing := next((setting for setting, is_missing in wanted.items() if is_missing), None):
        raise DHPError(f"{name} was built for {missing}, and its optimizer not: give OptimizerConfig {missing}=True.")


def require_fit(sample: Sample, name: str, description: ModelDescription) -> None:
    """What a model from `Job.load` needs of a sample that is sound in itself."""
    if (longest := description.longest_sample) and len(torch.as_tensor(sample.tokens)) > longest:
        raise DHPError(f"{name} has over {longest} tokens, past which dynamic rotary scaling is not supported: cut it.")
    if not sample.frames or (encoder := description.encoder) is None:
        return
    if description.rotary_axes().any() and (sample.positions is None or torch.as_tensor(sample.positions).ndim == 1):
        raise DHPError(f"{name} has frames, which need positions [3, T]: give processor.positions(T, frames).")
    side = encoder.patch * encoder.merge
    for frame, pixels in zip(sample.frames, map(torch.as_tensor, sample.pixels), strict=True):
        if pixels.dtype != torch.uint8 or pixels.shape != (*frame.shape, 3):
            raise DHPError(
                f"{name} has pixels of {pixels.dtype} {list(pixels.shape)} for {frame}: give the resized pictures as "
                f"uint8 {[*frame.shape, 3]}, not normalised."
            )
        pictures, height, width = frame.shape
        if encoder.tile:
            fits = (height, width, frame.tokens) == (encoder.tile, encoder.tile, encoder.tile_tokens)
        else:
            fits = height % side == width % side == 0 and frame.tokens == height * width // side**2
        if not fits or pictures not in (1, encoder.frames_per_span):
            raise DHPError(f"{name} has {frame}, which this encoder never makes: take it from Sample.from_corpus.")
