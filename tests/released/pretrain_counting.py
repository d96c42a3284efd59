"""A Megatron-LM script whose loader keeps a state of its own, for `--dataloader-save`."""

from functools import partial
from pathlib import Path

import torch
from megatron.training import get_args, global_vars

from tests.hosts.megatron_lm import pretrain_gpt


class Loader:
    """Item n is a sample whose tokens follow from n."""

    def __init__(self, position):
        self.position = position

    def __next__(self):
        self.position += 1
        tokens = torch.randint(60, (1, 9 + self.position % 5), generator=torch.Generator().manual_seed(self.position))
        return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:], "loss_mask": torch.ones(tokens[:, 1:].shape)}

    def save_state(self):
        return {"position": self.position}


def loaders_provider(sample_counts):
    position = 0
    if step := global_vars.get_train_state().iteration:
        (file,) = Path(get_args().dataloader_save, f"iter_{step:07d}").glob("*/train_dataloader_dprank000.pt")
        position = torch.load(file)["dataloader_state_dict"]["position"]
    return Loader(position), None, None


def forward_step(data_iterator, model):
    """As the manual has it for a model of one's own."""
    batch = next(data_iterator)
    assert batch.keys() >= {"padding_mask", "packed_seq_params", "pixels", "frames", "route"}
    assert batch["packed_seq_params"].cp_group.size() == 1 and batch["padding_mask"].shape == batch["tokens"].shape
    losses = model(batch["tokens"], None, None, labels=batch["labels"])
    return losses, partial(pretrain_gpt.loss_func, batch["loss_mask"])


def add_arguments(parser):
    parser.add_argument("--dataloader-save")
    return parser


if __name__ == "__main__":
    pretrain_gpt.main(loaders_provider, step=forward_step, extra_arguments=add_arguments)
