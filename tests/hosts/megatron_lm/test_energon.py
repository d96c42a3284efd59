"""Real Energon shards, with pictures, behind the read-ahead."""

import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.hosts.megatron_lm.jobs import GPT, assert_same_steps, attempt, baseline, from_step, train

SCRIPT = GPT.with_name("pretrain_captions.py")
SAMPLES, SIDE = 20, 4


def write_shards(folder):
    """Sample n has n + 2 words, and pictures stacked in one image."""
    energon = pytest.importorskip("megatron.energon")
    random, lengths = np.random.default_rng(0), []
    for shard in range(2):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(shard, SAMPLES, 2):
                image, rows = io.BytesIO(), SIDE * (1 + number % 3 + 6 * (number % 7 == 3))
                Image.fromarray(random.integers(0, 255, (rows, SIDE, 3), np.uint8)).save(image, "png")
                caption = " ".join(map(str, random.integers(1, 60, number + 2))).encode()
                for suffix, data in (("png", image.getvalue()), ("txt", caption)):
                    entry = tarfile.TarInfo(f"{number}.{suffix}")
                    entry.size = len(data)
                    archive.addfile(entry, io.BytesIO(data))
                lengths.append([rows + number + 1, rows, rows, number + 2])
    energon.BaseWebdatasetFactory.prepare_dataset(
        folder, ["0.tar", "1.tar"], split_parts_ratio=[("train", 1)], workers=1
    )
    description = {
        "sample_type": {"__module__": "megatron.energon", "__class__": "CaptioningSample"},
        "field_map": {"image": "png", "caption": "txt"},
    }
    (folder / ".nv-meta" / "dataset.yaml").write_text(json.dumps(description))
    return lengths


def test_each_sample_is_trained_on_once_across_a_checkpoint(tmp_path):
    sizes = write_shards(tmp_path)
    flags = f"--num-layers 2 --data-path {tmp_path} --dataloader-type external --train-iters 5 --global-batch-size 4"
    # Energon gives the same global batches wherever the number of workers in all is the same.
    expected = baseline(f"{flags} --num-workers 2", script=SCRIPT)

    flags += f" --num-workers 1 --dhp-max-tokens-per-rank 24 --dataloader-save {tmp_path}/loader"
    saved, own = tmp_path / "saved", {"way": "own", "script": SCRIPT}
    pool = f"{flags} --context-parallel-size 2"
    first = train(4, f"{pool} --save {saved} --save-interval 2 --exit-interval 2", tmp_path / "log", **own)
    assert_same_steps(first, expected, [1, 2])
    assert first.plans[0]["problem"]["cost"]["tokens_per_patch"] == 0.25
    second = train(4, f"{pool} {from_step(saved, 2)}", tmp_path / "log", **own)
    assert_same_steps(second, expected, [3, 4, 5])
    assert sorted(size for step in second.plans for size in step["sizes"]) == sorted(sizes)
    assert len(second.degrees()) > 1

    for outcome in attempt(2, f"{pool} {from_step(saved, 2)} --dhp --dhp-cpu", **own):
        assert "state for each of 2 data-parallel ranks, and this run has 1" in outcome.error
