"""Megatron's data flags, read as manifests."""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from megatron.training import print_rank_0
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_dhp.data.corpus import Corpus, open_corpus
from megatron_dhp.data.processors import Processor
from megatron_dhp.data.selection import Limit
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.arguments import parallelism_of
from megatron_dhp.finetune.streams import InEpochs, Passes, WatchedSteps, shuffled_rows
from megatron_dhp.hosts.handlers import SPLITS
from megatron_dhp.planner import ModelShape, SizeTable
from megatron_dhp.planner.builder import BudgetOrigin, TokenBudget, build_problem

_Blend = tuple[tuple[float | None, str], ...]  # each manifest's weight and path


class _Split(NamedTuple):
    blend: _Blend
    stretch: tuple[float, float]  # of each manifest, from 0 to 1


def set_evaluation_arguments(args: argparse.Namespace) -> None:
    """Evaluate only on data that was given for it. Megatron's defaults would hold samples out unasked."""
    args.sft = False  # it names a dataset of Megatron's, and has older versions weigh a short batch like a whole one
    if args.data_path and args.valid_data_path and not (args.train_data_path or args.split):
        args.data_path, args.train_data_path = None, args.data_path  # Megatron takes only one of the two spellings
    if args.data_path and (args.train_data_path or args.valid_data_path or args.test_data_path):
        raise DHPError(
            "--data-path is given beside the data of a split: use it with --split, or with --valid-data-path and no "
            "--split, or name the training data with --train-data-path alone."
        )
    if args.data_path or args.data_args_path:
        args.split = args.split or "100,0,0"
    elif args.split:
        raise DHPError(f"--split {args.split} divides --data-path, which is not given: drop it, or use --data-path.")
    has_training, has_validation, has_test = (found is not None for found in _manifests(args).values())
    if not has_training and not args.skip_train:
        raise DHPError(
            "there is no training data: name a file or folder of conversations with --data-path, and leave "
            "training a share of any --split."
        )
    if has_test and not has_validation:
        raise DHPError(
            "there is test data but no validation data, without which Megatron evaluates on neither: give "
            "--valid-data-path or a second share of --split, or drop the test data."
        )
    if args.eval_iters is None:
        args.eval_iters = int(has_validation)  # until the data are counted
    elif args.eval_iters > 0 and not has_validation:
        raise DHPError(
            f"--eval-iters is {args.eval_iters}, but there is no validation data: give --train-data-path and "
            "--valid-data-path, or --split such as 99,1,0, or --eval-iters 0."
        )
    if args.eval_interval is None:
        args.eval_interval = 1000


def open_corpora(
    args: argparse.Namespace, processor: Processor, settings: DataSettings, longest: int, shape: ModelShape, first: bool
) -> dict[str, Corpus]:
    """The splits that have data. The rank that goes `first` looks for changed media."""
    limit, limit_name = _limit(args, longest, shape)
    opened: dict[tuple[_Blend, str], Corpus] = {}
    open_one = partial(open_corpus, processor=processor, settings=settings, progress=first, check_media=first)
    corpora = {}
    for split, found in _manifests(args).items():
        if found is None or (split != "train" and not args.eval_iters):
            continue
        manifests, (begin, end) = found
        key = manifests, "train" if args.split else split  # shares are cut from a dataset's own training split
        if key not in opened:
            opened[key] = open_one(manifests, limit=limit, limit_name=limit_name, split=key[1])
            print_rank_0("\n".join(f"[dhp] {line}" for line in opened[key].summary()))
        corpora[split] = opened[key]
        if (begin, end) != (0, 1):
            corpora[split] = opened[key].part(begin, end, f"the {split} share of --split {args.split}")
        if split == "train" and args.epochs:
            corpora[split] = InEpochs(corpora[split], args.global_batch_size, opened[key])
    if not corpora:
        raise DHPError("no data was given: name a file or folder of conversations with --data-path.")
    return corpora


def open_sources(
    args: argparse.Namespace, corpora: Mapping[str, Corpus], most_batches: int | None
) -> dict[str, WatchedSteps]:
    """Held-out data are gone through whole, or for `most_batches`. They are the same samples every time."""
    sources: dict[str, WatchedSteps] = {}
    for split, corpus in corpora.items():
        if split == "train":
            sources[split] = WatchedSteps(corpus, **reading_options(args))
        else:
            batch = getattr(args, "eval_global_batch_size", None) or args.global_batch_size
            count = min(corpus.rows, most_batches * batch) if most_batches else corpus.rows
            rows = shuffled_rows(corpus.rows, 0, count, args.seed)
            sources[split] = Passes(corpus, rows, batch, **reading_options(args))
    return sources


def reading_options(args: argparse.Namespace) -> dict[str, object]:
    return {"seed": args.seed, "workers": args.num_workers, "mask_broken": args.broken_media == "mask"}


def _manifests(args: argparse.Namespace) -> dict[str, _Split | None]:
    try:
        whole, per_split = get_blend_and_blend_per_split(args)
    except AssertionError as error:
        raise DHPError("the data paths mix weights and paths unevenly: give a weight before each, or none.") from error
    blends, stretches = per_split or [None] * 3, [(0.0, 1.0)] * 3
    if whole is not None:
        stretches = _stretches(args.split)
        blends = [whole if end > begin else None for begin, end in stretches]
    return {
        split: blend and _Split(tuple(zip(blend[1] or [None] * len(blend[0]), blend[0], strict=True)), stretch)
        for split, blend, stretch in zip(SPLITS, blends, stretches, strict=True)
    }


def _stretches(split: str) -> list[tuple[float, float]]:
    try:
        shares = [float(share) for share in split.replace("/", ",").split(",")]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < np.inf:
        raise DHPError(f"--split is {split!r}: give the shares of training, validation and test, such as 99,1,0.")
    ends = np.cumsum([0, *shares, 0, 0][:4])
    ends = (ends / ends[-1]).tolist()
    return [(ends[i], ends[i + 1]) for i in range(3)]


def _limit(args: argparse.Namespace, longest: int, shape: ModelShape) -> tuple[Limit, str]:
    """Which sizes may be trained on. A budget that comes from memory is known, and checked, once the model is built."""
    budget, name = args.dhp_max_tokens_per_rank, f"--seq-length {longest}"
    if budget is None:
        return lambda sizes: SizeTable(sizes).tokens <= longest, name
    # What a given budget holds depends on neither the device nor its links.
    problem = build_problem(shape, parallelism_of(args), "cpu", TokenBudget(budget, BudgetOrigin.GIVEN))
    degree = problem.static_degree or problem.degrees()[-1]

    def fits(sizes: np.ndarray) -> np.ndarray:
        table = SizeTable(sizes)
        if args.objective == "dpo":
            loads = problem.least_loads_alone(table.in_pairs(), degree).repeat(2)
        else:
            loads = problem.least_loads_alone(table, degree)
        return (loads <= budget) & (table.tokens <= longest)

    recomputing = " with every layer recomputed" if problem.most_recompute else ""
    both = ", which must hold both sides of a pair, each with its prompt" if args.objective == "dpo" else ""
    return fits, f"{degree} ranks at --dhp-max-tokens-per-rank {budget}{recomputing}{both}, or {name}"
