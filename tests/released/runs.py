"""The commands under which release 0.1.0 wrote the stored files. The tests give today's code the same ones."""

import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

from tests import ranks

FILES = Path(__file__).with_name("files")
FAMILIES = ("qwen3_vl", "internvl")

# An index is tied to the absolute paths, times and modes of its files. This path is absolute, and yet moves with them.
INDEXED_MANIFEST = "/proc/self/cwd/data/train.jsonl"
INDEX = f"index {INDEXED_MANIFEST} --hf-model qwen3_vl --index-cache index --index-workers 1"

_COMMON = "--dhp --dhp-cpu --lr 1e-2 --lr-decay-style constant --adam-eps 1e-5 --log-interval 1 --train-iters 4"
COUNTING_SCRIPT = f"""
    {Path(__file__).with_name("pretrain_counting.py")} {_COMMON} --num-layers 1 --hidden-size 8 --ffn-hidden-size 8
    --num-attention-heads 2 --seq-length 16 --max-position-embeddings 16 --position-embedding-type rope
    --attention-dropout 0 --hidden-dropout 0 --init-method-std 0.2 --tokenizer-type NullTokenizer --vocab-size 63
    --make-vocab-size-divisible-by 32 --micro-batch-size 1 --global-batch-size 2 --eval-iters 0 --eval-interval 100
    --no-create-attention-mask-in-dataloader --dataloader-type external --dataloader-save counting-loader"""
RESUME_COUNTING = f"{COUNTING_SCRIPT} --train-iters 5 --load counting --override-opt_param-scheduler"

_SITE = "--model pipeline/model.yaml --site pipeline/{}.yaml"
NORTH, SOUTH = _SITE.format("north"), _SITE.format("south")


def vlm_flags(family):
    return f"{_COMMON} --hf-model {family} --random-init --data-path data/train.jsonl --dhp-config recipe.yaml"


def fix_times_and_modes(folder):
    for path in Path(folder).rglob("*.*"):
        path.chmod(0o644)
        os.utime(path, (1e9, 1e9))


def command(words):
    """What `megatron-dhp WORDS` prints."""
    from megatron_dhp.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = main(words.split())
        except SystemExit as end:
            status = end.code
    assert status == 0, f"megatron-dhp {words} exited with {status}"
    return printed.getvalue()


def run_module(module, words, folder):
    multiprocessing.set_start_method("fork", force=True)  # for data workers, as under torchrun
    os.chdir(folder)
    sys.argv = [module, *words.split()]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def train(module, words, count=1):
    """Runs `torchrun -m MODULE WORDS` in the working folder. Gives each step's loss and norm, and the output."""
    log = Path("trained.jsonl")
    outcomes = ranks.launch(run_module, count, module, f"{words} --dhp-step-log {log}", os.getcwd())
    assert not any(o.error for o in outcomes), "\n".join(f"{o.output[-1500:]}\n{o.error}" for o in outcomes)
    steps = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    return [[step["step"], step["loss"], step["grad_norm"]] for step in steps], outcomes[0].output


def weights_digest(folder):
    from safetensors.numpy import load_file

    tensors = {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.shape}".encode() + tensor.tobytes())
    return digest.hexdigest()
