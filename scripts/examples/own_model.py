"""A whole training script with its own samples, vision encoder and costs, for megatron-core 0.21.

The model learns to count the bright pictures in a strip of them. On a machine with no GPU:

    torchrun --nproc-per-node 3 scripts/examples/own_model.py --dhp --dhp-cpu
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.training import arguments, get_args, global_vars, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from torch import Tensor, nn

import megatron_dhp
from megatron_dhp import Frame, LoadedSample

SIDE = 4  # of a square picture, each row of which becomes one token
PICTURE, QUESTION, WORDS = 62, 63, 64  # the words below these two are the numbers
DEFAULTS = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --normalization RMSNorm --position-embedding-type rope
    --seq-length 192 --max-position-embeddings 192 --attention-dropout 0 --hidden-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 63 --dataloader-type external --eval-iters 0 --eval-interval 1000
    --micro-batch-size 1 --global-batch-size 12 --train-iters 20 --lr 1e-2 --log-interval 1
"""


def strips(first: int, stride: int) -> Iterator[Tensor]:
    """The loader: strips of 1 to 44 pictures, most of them short."""
    for number in range(first, sys.maxsize, stride):
        chance = torch.Generator().manual_seed(number)
        count = 1 + int(44 * torch.rand((), generator=chance) ** 4)
        yield torch.randint(2, (count, 1, 1), generator=chance) + torch.rand(count, SIDE, SIDE, generator=chance) / 4


def loaders(sample_counts: object) -> tuple[Iterator[Tensor], None, None]:
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    return strips(replica, replicas), None, None


def adapter(strip: Tensor) -> Iterator[LoadedSample]:
    """Tells DHP what it needs of an item: its tokens, and which of them stand for each picture."""
    tokens = torch.tensor([PICTURE] * SIDE * len(strip) + [QUESTION, int((strip[:, 0, 0] >= 1).sum())])
    columns = {"tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": tokens[:-1] == QUESTION}
    frames = [Frame(SIDE * n, tokens=SIDE, patches=SIDE, shape=(1, SIDE, SIDE)) for n in range(len(strip))]
    yield LoadedSample(columns, frames, pixels=list(strip))


class Counter(GPTModel):
    def __init__(self, config: TransformerConfig | None = None, **placement: Any) -> None:
        config = config or arguments.core_transformer_config_from_args(get_args())
        layers = get_gpt_layer_local_spec(normalization="RMSNorm")
        super().__init__(config, layers, WORDS, get_args().seq_length, position_embedding_type="rope", **placement)
        self.encoder = nn.Linear(SIDE, config.hidden_size)

    def forward(self, batch: dict[str, Any], packed_seq_params: PackedSeqParams) -> Tensor:
        """Each row's loss. The rank encodes the pictures that it was dealt, whichever ranks hold their tokens."""
        hidden, route = self.embedding(batch["tokens"], None), batch["route"]
        if route is not None:
            pictures = torch.cat([torch.empty(0, SIDE, SIDE), *(stack.frames for stack in batch["pixels"])])
            features = self.encoder(pictures.to(hidden)).flatten(0, 1)[:, None]
            features = megatron_dhp.place_features(features, route, packed_seq_params.cp_group)
            hidden = torch.where(torch.from_numpy(route.is_vision).to(hidden.device)[:, None, None], features, hidden)
        return super().forward(
            batch["tokens"], None, None, hidden, batch["labels"], packed_seq_params=packed_seq_params
        )


def forward_step(batches: Iterator[dict[str, Any]], model: Counter) -> tuple[Tensor, Callable[..., object]]:
    batch = next(batches)
    return model(batch, batch["packed_seq_params"]), partial(loss, batch["loss_mask"])


def loss(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, count = (losses.float() * mask).sum(), mask.sum()
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}


if __name__ == "__main__":
    sys.argv[1:1] = DEFAULTS.split()
    megatron_dhp.install(adapter=adapter, cost=lambda cost: replace(cost, seconds_per_patch=cost.seconds_per_token / 8))
    config = pretrain_cfg_container_from_args(arguments.parse_and_validate_args())
    global_vars.set_run_config(config)
    loaders.is_distributed = True
    pretrain(
        config, loaders, model_provider=Counter, model_type=ModelType.encoder_or_decoder, forward_step_func=forward_step
    )
