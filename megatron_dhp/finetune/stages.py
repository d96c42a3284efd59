"""Which layers each pipeline stage builds: as the user says, else as the checkpoint has them, else by the data."""

import argparse
import os
from functools import partial
from pathlib import Path

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.training import print_rank_0
from megatron.training.checkpointing import get_checkpoint_name

from megatron_dhp.data.corpus import Corpus
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.arguments import parallelism_of
from megatron_dhp.finetune.first_rank import Turn
from megatron_dhp.finetune.saved_split import LAYOUT_FLAG, LoadedCheckpoint, SavedSplit
from megatron_dhp.planner import ModelShape, estimate_cost, match_device
from megatron_dhp.planner.layer_split import (
    StageMemory,
    busiest_stage_share,
    choose_stage_layers,
    chunk_layers,
    even_stage_layers,
    layout_of_chunks,
)
from megatron_dhp.runtime.device import accelerator

_SAMPLES = 2**16  # of the stream, by which the split is chosen
_GIVE_A_SPLIT = (
    *("pipeline_model_parallel_layout", "num_layers_per_virtual_pipeline_stage"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    # MindSpeed's own splits, and its schedules that take no layout.
    *("noop_layers", "num_layer_list", "pipeline_num_transformer_layers"),
    *("schedules_method", "recompute_in_bubble", "recompute_in_advance", "optimize_send_recv_comm"),
)


class LayerSplit:
    """A run's split. It is made before Megatron checks its flags, and settled once the data are indexed."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._stages = args, args.pipeline_model_parallel_size
        self._virtual_stages = args.num_virtual_stages_per_pipeline_rank or 1
        self._is_ours = self._stages > 1 and all(
            getattr(args, name, None) is None or getattr(args, name) is False for name in _GIVE_A_SPLIT
        )
        self._loaded = LoadedCheckpoint.of_run(args)
        self._built: SavedSplit | None = None
        if self._is_ours:  # without a layout Megatron would refuse layers that do not divide evenly
            self._even = even_stage_layers(args.num_layers, self._stages, self._virtual_stages)
            args.pipeline_model_parallel_layout = layout_of_chunks(chunk_layers(self._even, self._virtual_stages))
            args.num_virtual_stages_per_pipeline_rank = None

    def settle(self, turn: Turn, corpus: Corpus, shape: ModelShape) -> None:
        """Gives Megatron the split, unless the user has."""
        if not self._is_ours:
            return
        chunks = turn.agreed("layers", lambda: self._choose(corpus, shape))
        self._args.pipeline_model_parallel_layout = layout_of_chunks(chunks) if len(set(chunks)) > 1 else None

    def check(self, config: TransformerConfig) -> None:
        """Notes the split that this config builds, and refuses it if the checkpoint cannot be loaded into it."""
        args, loaded, virtual_stages = self._args, self._loaded, config.virtual_pipeline_model_parallel_size
        turns = range(virtual_stages) if virtual_stages else [None]
        layout = config.pipeline_model_parallel_layout  # under one, Megatron's function passes over `pp_rank`
        count = layout.get_num_layers_to_build if layout else partial(get_num_layers_to_build, config)
        chunks = tuple(count(vp_stage=turn, pp_rank=stage) for turn in turns for stage in range(self._stages))
        by_buckets = args.use_distributed_optimizer and not args.dist_ckpt_optim_fully_reshardable
        binds = bool(by_buckets and not args.no_save_optim)
        self._built = SavedSplit(stages=self._stages, chunk_layers=chunks, binds_optimizer=binds)
        if loaded is not None:
            loaded.require_loadable(self._built, with_optimizer=not args.no_load_optim and not args.skip_train)

    def save(self, iteration: int, release: bool) -> None:
        """Notes the split in the folder of this iteration's checkpoint."""
        if self._built is not None and self._args.rank == 0:
            self._built.save(Path(get_checkpoint_name(self._args.save, iteration, release, return_base_dir=True)))

    def _choose(self, corpus: Corpus, shape: ModelShape) -> tuple[int, ...]:
        """The layers of each model chunk. The log says why."""
        device, capacity = self._device()
        cost, sizes = estimate_cost(shape, device), corpus.size_table(corpus.order(0, min(len(corpus), _SAMPLES), 0))
        most = self._most_layers(shape, capacity)
        best = choose_stage_layers(
            cost, sizes, shape.layers, self._stages, virtual_stages=self._virtual_stages, most_layers=most
        )
        for_data = chunk_layers(best, self._virtual_stages)
        kept = self._of_checkpoint()
        chunks = kept or for_data
        by_stage = [sum(chunks[stage :: self._stages]) for stage in range(self._stages)]
        share, least, if_even = (busiest_stage_share(cost, sizes, each) for each in (by_stage, best, self._even))
        if kept is None:
            origin, other = "chosen from the data", f" ({if_even:.0%} if even)" if best != self._even else ""
        else:
            origin = "as the checkpoint has them"
            other = f" ({least:.0%} under '{layout_of_chunks(for_data)}')" if least < share else ""
        in_place = ", in place of --num-virtual-stages-per-pipeline-rank," if self._virtual_stages > 1 else ""
        print_rank_0(
            f"[dhp] layers of the stages: {', '.join(map(str, by_stage))}, {origin}; by estimate the busiest has "
            f"{share:.0%} of the work{other}\n"
            f"[dhp] that is {LAYOUT_FLAG} '{layout_of_chunks(chunks)}'; give this flag{in_place} to set another"
        )
        return chunks

    def _of_checkpoint(self) -> tuple[int, ...] | None:
        """The split to keep. A resumed run always keeps it, so that it repeats one that never stopped."""
        loaded, count = self._loaded, self._stages * self._virtual_stages
        if loaded is None or not (loaded.resumes or loaded.binds_weights):
            return None
        if (saved := loaded.split) is not None:
            return saved.chunk_layers if (saved.stages, len(saved.chunk_layers)) == (self._stages, count) else None
        if self._args.num_layers % count == 0:
            return chunk_layers(self._even, self._virtual_stages)
        if loaded.binds_weights:
            raise DHPError(f"{loaded.folder} does not say how its layers are split: give that run's {LAYOUT_FLAG}.")
        return None

    def _device(self) -> tuple[str, int | None]:
        """This rank's entry in the device table, and its memory. A CPU's sets no limit."""
        if self._args.dhp_cpu:
            return "cpu", None
        device = getattr(torch, accelerator()).get_device_properties(int(os.environ.get("LOCAL_RANK", 0)))
        return match_device(device.name)[0], device.total_memory

    def _most_layers(self, shape: ModelShape, capacity_bytes: int | None) -> tuple[int, ...] | None:
        args, parallelism = self._args, parallelism_of(self._args)
        if args.recompute_granularity == "full" and args.recompute_method == "block":
            return self._even  # that count of layers is for each stage, so one more would be kept whole
        if capacity_bytes is None:
            return None
        shards = len(parallelism.pools[0]) // args.num_distributed_optimizer_instances
        memory = StageMemory(
            shape=shape,
            parallelism=parallelism,
            optimizer_shards=shards if args.use_distributed_optimizer else 1,
            experts=args.num_experts,
            expert_parallel=args.expert_model_parallel_size,
            capacity_bytes=capacity_bytes,
        )
        return memory.most_layers(args.dhp_max_tokens_per_rank)
