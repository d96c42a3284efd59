"""Video files, through PyAV. Pictures are counted from packets, since headers often lack the count or lie."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from megatron_dhp.data.media.files import MAX_PIXELS, MediaInfo, check_pixels
from megatron_dhp.errors import DHPError

# Containers that hold their own pictures. Playlists (HLS, DASH, concat, SDP) name other files and hosts.
_CONTAINERS = "mov,matroska,avi,flv,mpegts,mpeg,ogg,asf,gif,apng,h264,hevc,m4v,mpegvideo,ivf,obu,mxf,nut,yuv4mpegpipe"
_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
_TOLERANCE = 1e-6  # seconds, so that a picture exactly at the start time is in and one at the end time is out


@dataclass(frozen=True)
class _Timeline:
    height: int
    width: int
    turns: int
    fps: float
    seconds: np.ndarray  # of every picture, from the first
    times: np.ndarray | None  # the same in the stream's units; None where they cannot be trusted
    keys: np.ndarray
    ends_early: bool


def probe_video(path: str, stamp: int, start: float, end: float) -> MediaInfo:
    timeline = _timeline(path, stamp)
    first, last = np.searchsorted(timeline.seconds, [start - _TOLERANCE, end - _TOLERANCE]).tolist()
    if first == last:
        duration = timeline.seconds[-1] + 1 / timeline.fps
        raise DHPError(f"it lasts {duration:.2f} s and has no frame from {start:g} s to {end:g} s: correct the times")
    fps = timeline.fps if last - first == len(timeline.seconds) else _rate(timeline.seconds[first:last], timeline.fps)
    ends_early = timeline.ends_early and last == len(timeline.seconds)
    info = MediaInfo(timeline.height, timeline.width, last - first, fps, first, timeline.turns, ends_early=ends_early)
    if timeline.times is None:
        return info
    times = timeline.times[first:last]
    low, high = np.searchsorted(timeline.keys, times[[0, -1]], side="right")
    return info._replace(times=_pack(times), keys=_pack(timeline.keys[max(0, low - 1) : high]))


def read_video(path: str, info: MediaInfo, pictures: Sequence[int]) -> Iterator[np.ndarray]:
    """The given pictures, which ascend, as upright uint8 [height, width, 3]."""
    reformatter = VideoReformatter()
    for frame in _seek_frames(path, info, pictures) if info.times else _count_frames(path, info, pictures):
        picture = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        yield np.ascontiguousarray(np.rot90(picture, info.turns) if info.turns else picture)


@contextmanager
def _opened(path: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = {"max_pixels": str(MAX_PIXELS)}
    try:
        container = av.open(f"file:{path}", options=options, container_options=_OPTIONS)
    except (ValueError, EOFError):
        raise DHPError("it is damaged, or not a video in a known container (playlists are refused)") from None
    with container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise DHPError("it has no video stream that can be decoded")
        check_pixels(stream.codec_context.height, stream.codec_context.width)
        stream.codec_context.thread_count = 1  # there is a worker process for each core already
        yield container, stream


@lru_cache(maxsize=8)  # clips of one long video tend to stand together
def _timeline(path: str, stamp: int) -> _Timeline:
    with _opened(path) as (container, stream):
        frame = next(container.decode(stream), None)
        if frame is None:
            raise DHPError("it has no frame that can be decoded")
        check_pixels(frame.height, frame.width)
        # AVI has no presentation times, so FFmpeg guesses those of reordered frames, and not always rightly.
        timed = frame.pts is not None and not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        found = _times_from_table(container, stream, frame.pts) if timed else None
        unit, rate = float(stream.time_base), float(stream.average_rate or stream.guessed_rate or 25)
        listed = stream.frames
        duration = stream.duration * unit if stream.duration else (container.duration or 0) / av.time_base
    if timed and found is None:
        found = _times_from_packets(path, frame.pts)
    if found is None:
        with _opened(path) as (container, stream):
            seconds = np.arange(sum(1 for _ in container.decode(stream))) / rate
    else:
        seconds = (found[0] - found[0][0]) * unit
    if len(seconds) != listed:
        rate = _rate(seconds, rate)
    ends_early = max(0, frame.pts or 0) * unit + len(seconds) / rate < 0.9 * duration - 0.1
    turns = round(frame.rotation / 90) % 4
    height, width = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
    times, keys = found or (None, np.empty(0, np.int64))
    return _Timeline(height, width, turns, rate, seconds, times, keys, ends_early)


def _rate(seconds: np.ndarray, stated: float) -> float:
    """The header's rate stands, as in transformers, unless the pictures are more than one frame off it."""
    steps, span = len(seconds) - 1, float(seconds[-1] - seconds[0])
    return stated if abs(span * stated - steps) <= 1 else steps / span


def _times_from_table(
    container: InputContainer, stream: av.VideoStream, first: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Spares reading a whole MP4 whose header lists evenly spaced pictures, if the file's end bears it out."""
    entries = stream.index_entries
    if "mp4" not in container.format.name or len(entries) != stream.frames or len(entries) < 2:
        return None
    table = np.array([(e.timestamp, e.is_keyframe, e.is_discard, e.pos + e.size) for e in entries], np.int64)
    steps = np.diff(table[:, 0])
    if steps[0] <= 0 or (steps != steps[0]).any() or table[:, 2].any() or table[:, 3].max() > container.size:
        return None
    times = first + steps[0] * np.arange(len(table))
    container.seek(int(times[-1]), stream=stream)
    tail = sorted(packet.pts for packet in container.demux(stream) if packet.size)
    if not tail or tail != times[-len(tail) :].tolist():
        return None
    return times, times[table[:, 1] > 0]


def _times_from_packets(path: str, first: int) -> tuple[np.ndarray, np.ndarray] | None:
    times: list[int] = []
    keys: list[int] = []
    with _opened(path) as (container, stream):
        for packet in container.demux(stream):
            if not packet.size or packet.is_discard:
                continue
            if packet.pts is None:
                return None
            if packet.is_corrupt:
                raise DHPError(f"it is cut short or damaged after {len(times)} frames")
            if packet.pts >= first:
                times.append(packet.pts)
                if packet.is_keyframe:
                    keys.append(packet.pts)
    ordered = np.unique(times)
    if len(ordered) != len(times) or not times or keys != sorted(keys):
        return None
    return ordered, np.array(keys, np.int64)


def _count_frames(path: str, info: MediaInfo, pictures: Sequence[int]) -> Iterator[av.VideoFrame]:
    with _opened(path) as (container, stream):
        frames = enumerate(container.decode(stream))
        for picture in pictures:
            frame = next((frame for number, frame in frames if number == info.first + picture), None)
            if frame is None:
                raise DHPError(f"it ends before frame {info.first + picture}")
            yield frame


def _seek_frames(path: str, info: MediaInfo, pictures: Sequence[int]) -> Iterator[av.VideoFrame]:
    times, keys = _unpack(info.times), _unpack(info.keys)
    done = 0
    with _opened(path) as (container, stream):
        frames, position = container.decode(stream), None
        for picture in pictures:
            wanted = int(times[picture])
            key = int(np.searchsorted(keys, wanted, side="right")) - 1
            if key >= 0 and (info.first + picture > 0 if position is None else keys[key] > position):
                if position is None and stream.codec_context.name == "h264":
                    # Only the first packet names the encoder, and the decoder needs that to undo old x264's faults.
                    stream.decode(next(container.demux(stream)))
                # Some containers land after the key frame that was asked for, so the one before is tried too.
                for target in keys[max(0, key - 1) : key + 1][::-1]:
                    container.seek(int(target), stream=stream)
                    frames = container.decode(stream)
                    if (frame := _advance(frames, wanted)) is not None:
                        break
            else:
                frame = _advance(frames, wanted)
            if frame is None:
                break
            yield frame
            position, done = wanted, done + 1
    if done < len(pictures):
        yield from _scan_frames(path, info, times, pictures[done:])


def _advance(frames: Iterator[av.VideoFrame], wanted: int) -> av.VideoFrame | None:
    frame = next((frame for frame in frames if frame.pts is not None and frame.pts >= wanted), None)
    return frame if frame is not None and frame.pts == wanted else None


def _scan_frames(path: str, info: MediaInfo, times: np.ndarray, pictures: Sequence[int]) -> Iterator[av.VideoFrame]:
    """Reads from the start, where seeking fails. A lone packet that shows nothing leaves the last picture up."""
    with _opened(path) as (container, stream):
        frames = (frame for frame in container.decode(stream) if frame.pts is not None)
        shown, coming = None, next(frames, None)
        for picture in pictures:
            while coming is not None and coming.pts <= times[picture]:
                shown, coming = coming, next(frames, None)
            if shown is None or (picture > 0 and shown.pts < times[picture - 1]):
                raise DHPError(f"frame {info.first + picture} is missing from it")
            yield shown


def _pack(times: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.diff(times, prepend=0).astype("<i8").tobytes())).decode()


def _unpack(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()
