"""The tokens of a table's videos and images, from the sampler that training would use."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from megatron_dhp import registry
from megatron_dhp.config.refusals import flag
from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.files import MediaInfo, check_pictures, check_pixels
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.models import TOKENS_PER_FRAME, Model
from megatron_dhp.registry import Encoder
from megatron_dhp.tools.simulate.table import Table

_USUAL_SIZE = (720, 1280)  # of a video whose own is not given
_USUAL_SOURCE_FPS = 30.0
_USUAL_FPS = 2.0
_USUAL_ENCODER = Encoder(layers=1, hidden=1, ffn_hidden=1, patch=16, merge=2, frames_per_span=2)  # for a text model
_MOST_TILES = 12
_VIDEO, _IMAGE = Medium("video", ""), Medium("image", "")
# A token of the text around pictures: a special one, a word, or any other character, as digits are.
_TOKEN = re.compile(r"<[^<>\s]+>| ?[A-Za-z]+|.", re.DOTALL)
SAMPLING_SETTINGS = tuple(name for name in DataSettings.__annotations__ if name.startswith(("image_", "video_")))


class MediumSize(NamedTuple):
    vision_tokens: int = 0
    patches: int = 0
    frames: int = 0  # of the encoder, all of one size: images, tiles or spans of video frames
    text_tokens: int = 0  # of timestamps and markers
    shrunk_to: tuple[int, int] | None = None


def size_media(
    table: Table,
    model: Model,
    settings: DataSettings,
    tokens_per_frame: int | None,
    source_fps: float | None,
    notes: list[str],
) -> list[MediumSize]:
    """A size for each row. What is assumed is added to `notes`."""
    infos = _media_of(table, source_fps, settings.video_fps or 0, notes)
    family = registry.families().get(model.checkpoint.model_type)
    if not any(infos):
        return [MediumSize()] * len(infos)
    if family and family.encoder and not tokens_per_frame:
        size = _as_in_training(family, model, settings, infos, notes)
    else:
        reason = "--tokens-per-frame" if tokens_per_frame else f"{model.name}, whose processor no family describes"
        _refuse_flags(settings, ("video_fps", "video_max_frames"), f"a table under {reason}")
        size = partial(_estimated, model.encoder or _USUAL_ENCODER, settings, tokens_per_frame)
        notes.append(
            f"estimated media from the encoder alone: {settings.video_fps or _USUAL_FPS:g} frames a second "
            f"(--video-fps), {tokens_per_frame or f'by size or else {TOKENS_PER_FRAME}'} tokens a frame "
            "(--tokens-per-frame)"
        )
    sizes: dict[tuple[Medium, MediaInfo] | None, MediumSize] = {None: MediumSize()}
    for row, each in enumerate(infos):
        try:
            if each and each not in sizes:
                check_pixels(each[1].height, each[1].width)
                check_pictures(each[1].pictures)
                sizes[each] = size(*each)
        except DHPError as error:
            raise DHPError(f"{table.place(row)}: {error}") from None
    if shrunk := sorted(filter(None, (sizes[each].shrunk_to for each in infos)), key=math.prod):
        median, least = (f"{width} x {height}" for height, width in (shrunk[len(shrunk) // 2], shrunk[0]))
        notes.append(f"shrank {len(shrunk):,} video(s) to fit --video-max-pixels: median {median}, smallest {least}")
    return [sizes[each] for each in infos]


def _media_of(
    table: Table, source_fps: float | None, sampled_fps: float, notes: list[str]
) -> list[tuple[Medium, MediaInfo] | None]:
    """What the index would know of each row's medium, but a size of 0 where the table gives none."""
    seconds, frames, rates, heights, widths = map(table.column, ("duration_s", "frames", "fps", "height", "width"))
    if (half := (heights == 0) != (widths == 0)).any():
        raise DHPError(f"{table.place(int(half.argmax()))}: there is only one of width and height; give both")
    rates, timed = np.where(rates > 0, rates, source_fps or 0), seconds > 0
    usual = max(_USUAL_SOURCE_FPS, sampled_fps)
    rates = np.where(timed & (rates == 0), np.where(frames > 0, frames / np.where(timed, seconds, 1), usual), rates)
    frames = np.where(timed, np.maximum(np.round(seconds * rates), 1), frames)
    if ((rates == 0) & (frames > 0)).any():
        notes.append("took frames as already sampled; if they are all the frames of a file, give --source-fps")
    if {"duration_s", "frames"} & table.columns.keys() and (still := np.count_nonzero(frames == 0)):
        notes.append(f"took {still:,} row(s) without a duration or frames as images or text")
    return [
        (_VIDEO, MediaInfo(int(height), int(width), int(count), rate or None))
        if count
        else ((_IMAGE, MediaInfo(int(height), int(width))) if height else None)
        for height, width, count, rate in np.stack([heights, widths, frames, rates], axis=1).tolist()
    ]


def _refuse_flags(settings: DataSettings, usable: tuple[str, ...], source: str) -> None:
    for name in SAMPLING_SETTINGS:
        if name not in usable and getattr(settings, name) is not None:
            raise DHPError(f"{flag(name)} has no effect on {source}; drop it")


def _as_in_training(
    family: registry.Family,
    model: Model,
    settings: DataSettings,
    infos: list[tuple[Medium, MediaInfo] | None],
    notes: list[str],
) -> Callable[[Medium, MediaInfo], MediumSize]:
    from megatron_dhp.data.processors.sampler import MediaSampler, ProcessorConfigs  # loads torch

    checkpoint = model.checkpoint
    sampler_type: type[MediaSampler] = registry.load(family.processor).sampler_type
    configs = None if checkpoint.on_hub else ProcessorConfigs.read(checkpoint)  # a preset has no folder
    sampler = sampler_type(checkpoint, configs or sampler_type.published_configs(checkpoint), settings)
    _refuse_flags(settings, sampler.flags, model.name)
    source = "its processor's files" if configs else "the published processor's settings"
    notes.append(f"sized media as training {model.name} does, by {source} and the flags")
    if any(each and not each[1].height for each in infos):
        notes.append(f"took videos without a width and height as {_USUAL_SIZE[1]} x {_USUAL_SIZE[0]}")
    known: dict[tuple[object, ...], MediumSize] = {}

    def size(medium: Medium, info: MediaInfo) -> MediumSize:
        if medium.kind not in sampler.row_keys:
            raise DHPError(f"{model.name} takes no {medium.kind}s; use another model")
        info = info if info.height else info._replace(height=_USUAL_SIZE[0], width=_USUAL_SIZE[1])
        # Videos of as many frames, whose timestamps have as many digits, are as long.
        digits = len(str(int(info.pictures / (info.fps or 1))))
        key = (medium.kind, info.height, info.width, sampler.frame_count(medium, info), digits)
        if key not in known:
            text, views, is_video = sampler.show(medium, info)
            known[key] = MediumSize(
                sum(view.tokens for view in views),
                sum(view.patches for view in views),
                len(views),
                len(_TOKEN.findall(text)) - len(views),
                sampler.shrunk_to(medium, info) if is_video else None,
            )
        return known[key]

    return size


def _estimated(
    encoder: Encoder, settings: DataSettings, tokens_per_frame: int | None, medium: Medium, info: MediaInfo
) -> MediumSize:
    """For a model that has no sampler, whose pictures are taken to be resized already."""
    by_size = info.height * info.width / encoder.pixels_per_token
    if medium.kind == "video":
        fps = settings.video_fps or _USUAL_FPS
        count = max(1, round(info.pictures * min(1, fps / info.fps))) if info.fps else info.pictures
        frames = math.ceil(min(count, settings.video_max_frames or count) / encoder.frames_per_span)
        stated = (tokens_per_frame or encoder.tile_tokens) * encoder.frames_per_span
        tokens = stated or (max(1, round(by_size)) if by_size else TOKENS_PER_FRAME * encoder.frames_per_span)
    elif encoder.tile_tokens:
        tiles = min(max(round(by_size / encoder.tile_tokens), 1), _MOST_TILES)
        frames, tokens = tiles + (tiles > 1), encoder.tile_tokens  # several tiles come with a thumbnail
    else:
        frames, tokens = 1, math.ceil(by_size)
    return MediumSize(frames * tokens, frames * tokens * encoder.patches_per_token, frames)
