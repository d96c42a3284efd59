"""What a user can set about data, shared by `megatron-dhp index` and the training script."""

import argparse
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from megatron_dhp.config.flags import FlagSettings, Help
from megatron_dhp.config.values import Between, Count, PathText, Text

_Rate: TypeAlias = Annotated[float, Between(1e-6, 1e6)]
_Pixels: TypeAlias = Annotated[int, Between(1, 10**12)]
_Processes: TypeAlias = Annotated[int, Between(1, 1024)]


@dataclass(frozen=True, kw_only=True)
class DataSettings(FlagSettings):
    """How manifests and media are read. Each field is a flag; None samples as the checkpoint's processor does."""

    objective: Annotated[
        Literal["sft", "dpo"], Help("sft learns each row's answers; dpo reads rows as preference pairs (default: sft)")
    ] = "sft"
    columns: Annotated[
        Text | None, Help("other names for a row's keys, as in caption=response,photo=image", "THEIRS=OURS,...")
    ] = None
    prompt: Annotated[Text | None, Help("the question of rows that have an answer and no question", "TEXT")] = None
    media_root: Annotated[
        PathText | None, Help("where relative media paths start (default: the manifest's folder)", "DIR")
    ] = None
    video_fps: Annotated[_Rate | None, Help("frames sampled for each second of video", "FPS")] = None
    video_min_frames: Annotated[Count | None, Help("fewest frames sampled from a video that has that many", "N")] = None
    video_max_frames: Annotated[Count | None, Help("most frames sampled from a video, spread over all of it", "N")] = (
        None
    )
    video_min_pixels: Annotated[_Pixels | None, Help("Qwen: fewest pixels in all frames of a video together", "N")] = (
        None
    )
    video_max_pixels: Annotated[_Pixels | None, Help("Qwen: most pixels in all frames of a video together", "N")] = None
    video_max_frame_pixels: Annotated[_Pixels | None, Help("Qwen: most pixels in one frame of a video", "N")] = None
    image_min_pixels: Annotated[_Pixels | None, Help("Qwen: fewest pixels in a resized image", "N")] = None
    image_max_pixels: Annotated[_Pixels | None, Help("Qwen: most pixels in a resized image", "N")] = None
    image_min_tiles: Annotated[Count | None, Help("InternVL: fewest tiles that an image is cut into", "N")] = None
    image_max_tiles: Annotated[Count | None, Help("InternVL, SmolVLM: most tiles that an image is cut into", "N")] = (
        None
    )
    bad_samples: Annotated[
        Literal["stop", "skip"], Help("what to do with malformed samples and unreadable files (default: stop)")
    ] = "stop"
    long_samples: Annotated[
        Literal["stop", "skip", "thin"] | None,
        Help("what to do with over-long samples; thin samples their videos more thinly (default: as --bad-samples)"),
    ] = None
    broken_media: Annotated[
        Literal["stop", "mask"], Help("what to do when a file breaks during training (default: stop)")
    ] = "stop"
    index_cache: Annotated[
        PathText | None, Help("where size indexes are kept (default: .dhp-index by the manifest)", "DIR")
    ] = None
    index_workers: Annotated[
        _Processes | None, Help("processes that build an index (default: one a core, up to 32)", "N")
    ] = None

    def sampling(self) -> dict[str, float]:
        """The settings for images and videos that were given."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name: value for name, value in given.items() if name.startswith(("image_", "video_"))}


def add_data_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    DataSettings.add_flags(
        parser.add_argument_group("media and manifests", "Sampling defaults to the checkpoint's processor.")
    )
    return parser
