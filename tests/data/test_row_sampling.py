"""A row's sampling keys give what the family's own loader gives, or are refused."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from qwen_vl_utils import vision_process

from megatron_dhp.data.conversation import Medium, Sampling
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError

CELL = 32 * 32
CLIP, PHOTO = MediaInfo(360, 640, 207, 25), MediaInfo(333, 700)


def show(processor, info, **keys):
    medium = Medium("video" if info.fps else "image", "a", sampling=Sampling(**keys))
    return processor.show(SimpleNamespace(media=[medium]), [info])[0]


@pytest.fixture(scope="module")
def roomy_qwen(checkpoints):
    """With the limits that qwen-vl-utils has where a row states none."""
    limits = {"image_min_pixels": 4 * CELL, "image_max_pixels": 16384 * CELL, "video_max_pixels": 230_400 * CELL}
    limits |= {"video_max_frame_pixels": 768 * CELL, "video_max_frames": 768}
    return load_processor(checkpoints["qwen3_vl"], DataSettings(**limits))


@pytest.mark.parametrize(
    "keys",
    [
        {"max_pixels": 50_176},
        {"min_pixels": 500_000},
        {"min_pixels": 50_176, "max_pixels": 50_176},
        {"resized_height": 280, "resized_width": 420},
    ],
)
def test_qwen_images(keys, roomy_qwen):
    theirs = vision_process.fetch_image({"image": Image.new("RGB", (700, 333)), **keys}, image_patch_size=16)
    assert show(roomy_qwen, PHOTO, **keys).views[0].size == theirs.size[::-1]


@pytest.mark.parametrize(
    "keys",
    [
        *({"nframes": count} for count in (2, 5, 7, 30)),
        {"sample_fps": 0.9},
        {"sample_fps": 0.1, "min_frames": 5},
        {"max_frames": 7},
        {"max_pixels": 360 * 420},
        {"min_pixels": 4 * CELL, "max_pixels": 20 * CELL},
        {"min_pixels": 300 * CELL, "nframes": 2},
        {"total_pixels": 1200 * CELL},
        {"total_pixels": 100 * CELL, "min_pixels": 16 * CELL},
        {"resized_height": 100, "resized_width": 280},
    ],
    ids=str,
)
def test_qwen_videos(keys, roomy_qwen, monkeypatch):
    def read(part):
        count = vision_process.smart_nframes(part, CLIP.pictures, CLIP.fps)
        return torch.zeros(count, 1, CLIP.height, CLIP.width, dtype=torch.uint8), {}, 0

    monkeypatch.setitem(vision_process.VIDEO_READER_BACKENDS, vision_process.get_video_reader_backend(), read)
    part = {"video": "a.mp4", **{key.removeprefix("sample_"): value for key, value in keys.items()}}
    frames, _, *size = vision_process.fetch_video(part, image_patch_size=16).shape
    views = show(roomy_qwen, CLIP, **keys).views
    assert views[0].size == tuple(size)
    pictures = [number for view in views for number in view.pictures]
    assert pictures == np.linspace(0, CLIP.pictures - 1, frames).round().tolist()


@pytest.mark.parametrize(
    ("model", "info", "keys", "flags"),
    [
        ("internvl", PHOTO, {"max_tiles": 1}, {"image_max_tiles": 1}),
        ("internvl", PHOTO, {"min_tiles": 8}, {"image_min_tiles": 8}),
        ("internvl", CLIP, {"nframes": 13}, {"video_min_frames": 13, "video_max_frames": 13}),
        ("internvl", CLIP, {"sample_fps": 3, "max_tiles": 1}, {"video_fps": 3}),
        ("smolvlm", PHOTO, {"max_tiles": 1}, {"image_max_tiles": 1}),
        ("smolvlm", CLIP, {"max_frames": 3}, {"video_max_frames": 3}),
        ("smolvlm", CLIP, {"sample_fps": 0.5}, {"video_fps": 0.5}),
    ],
)
def test_a_key_does_what_its_flag_does(model, info, keys, flags, tmp_path):
    """The flags are compared with transformers elsewhere."""
    plain = load_processor(folder := write_tiny_model(tmp_path, model))
    assert show(plain, info, **keys) == show(load_processor(folder, DataSettings(**flags)), info) != show(plain, info)


@pytest.mark.parametrize(
    ("family", "info", "keys", "message"),
    [
        ("qwen3_vl", PHOTO, {"max_tiles": 4}, 'cannot follow "max_tiles" on its images'),
        ("internvl", PHOTO, {"max_pixels": 4096}, 'cannot follow "max_pixels".*use min_tiles, max_tiles'),
        ("internvl", CLIP, {"total_pixels": 4096}, 'cannot follow "total_pixels" on its videos'),
        ("qwen3_vl", PHOTO, {"min_pixels": 10**12}, "over the limit"),
        ("internvl", PHOTO, {"max_tiles": 10**9}, "over the limit of 1,024"),
    ],
)
def test_keys_that_cannot_be_followed(family, info, keys, message, processors):
    with pytest.raises(DHPError, match=message):
        show(processors[family], info, **keys)


def test_only_the_budget_for_all_frames_counts_as_shrinking(roomy_qwen):
    video = Medium("video", "a")
    minute, hour = (MediaInfo(1080, 1920, 30 * seconds, 30) for seconds in (60, 3600))
    assert roomy_qwen.shrunk_to(video, minute) is None
    assert show(roomy_qwen, minute).views[0].size == (640, 1152)
    assert roomy_qwen.shrunk_to(video, hour) == show(roomy_qwen, hour).views[0].size < (640, 1152)
