"""A script with its own sample type, model and cost, on Energon shards. It calls `install()` after its imports."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from megatron.core import mpu
from megatron.core.models.gpt import GPTModel
from megatron.energon import DefaultTaskEncoder, WorkerConfig, get_savable_loader, get_train_dataset
from megatron.training import get_args, global_vars
from torch import nn

import megatron_dhp
from megatron_dhp import Frame, LoadedSample
from tests.hosts.megatron_lm import pretrain_gpt

SIDE = 4  # of a square picture, each row of which becomes one token


class Encoder(DefaultTaskEncoder):
    def batch(self, samples):
        (sample,) = samples
        pictures = sample.image.permute(1, 2, 0).reshape(-1, SIDE, SIDE * 3)
        return {"pictures": pictures, "words": torch.tensor([int(word) for word in sample.caption.split()])}


class Loader:
    def __init__(self, loader):
        self.loader, self.items = loader, None

    def __next__(self):
        self.items = self.items or iter(self.loader)
        return next(self.items)

    def save_state(self):
        return self.loader.save_state_rank()


def loaders_provider(sample_counts):
    args, rank = get_args(), mpu.get_data_parallel_rank()
    workers = WorkerConfig(rank=rank, world_size=mpu.get_data_parallel_world_size(), num_workers=args.num_workers)
    dataset = get_train_dataset(
        args.data_path[0],
        worker_config=workers,
        batch_size=1,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
    )
    loader = get_savable_loader(dataset)
    if step := global_vars.get_train_state().iteration:
        for file in Path(args.dataloader_save, f"iter_{step:07d}").glob(f"*/train_dataloader_dprank{rank:03d}.pt"):
            loader.restore_state_rank(torch.load(file, weights_only=False)["dataloader_state_dict"])
    return Loader(loader), None, None


def columns_of(item):
    tokens = torch.cat([torch.zeros(SIDE * len(item["pictures"]), dtype=torch.long), item["words"]])
    return {"tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": (tokens[1:] > 0).float()}


def adapter(item):
    frames = [Frame(SIDE * number, SIDE, SIDE, (1, SIDE, SIDE)) for number in range(len(item["pictures"]))]
    yield LoadedSample(columns_of(item), frames, item["pictures"])


class Captioner(GPTModel):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tower = nn.Linear(SIDE * 3, self.config.hidden_size)

    def forward(self, input_ids, labels, pictures, route=None, packed_seq_params=None):
        hidden, features = self.embedding(input_ids, None), self.tower(pictures).flatten(0, 1)[:, None]
        if route is None:
            hidden = torch.cat([features, hidden[len(features) :]])
        else:
            features = megatron_dhp.place_features(features, route, packed_seq_params.cp_group)
            hidden = torch.where(torch.from_numpy(route.is_vision)[:, None, None], features, hidden)
        return super().forward(input_ids, None, None, hidden, labels, packed_seq_params=packed_seq_params)


def forward_step(data_iterator, model):
    batch = next(data_iterator)
    if "packed_seq_params" in batch:
        pictures = torch.cat([torch.empty(0, SIDE, SIDE * 3), *(pixels.frames for pixels in batch["pixels"])])
        losses = model(batch["tokens"], batch["labels"], pictures, batch["route"])
    else:
        pictures, batch = batch["pictures"], {key: column[None] for key, column in columns_of(batch).items()}
        losses = model(batch["tokens"], batch["labels"], pictures)
    return losses, partial(pretrain_gpt.loss_func, batch["loss_mask"])


def add_arguments(parser):
    parser.add_argument("--dataloader-save")
    return parser


if __name__ == "__main__":
    if "--dhp" in sys.argv:
        megatron_dhp.install(adapter=adapter, cost=lambda cost: replace(cost, tokens_per_patch=0.25))
    pretrain_gpt.main(
        loaders_provider, partial(pretrain_gpt.model_provider, kind=Captioner), forward_step, add_arguments
    )
