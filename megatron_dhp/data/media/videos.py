"""Video files, through PyAV. Pictures are counted from packets, since headers often lack the count or lie."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from packaging.version import Version

from megatron_dhp.data.conversation import Stored
from megatron_dhp.data.media.files import MAX_PIXELS, MediaInfo, check_pictures, check_pixels, pack, unpack
from megatron_dhp.data.media.images import on_white
from megatron_dhp.data.media.timeline import Timeline, average_rate
from megatron_dhp.errors import DHPError

# Containers that hold their own pictures. Playlists (HLS, DASH, concat, SDP) name other files and hosts.
_CONTAINERS = "mov,matroska,avi,flv,mpegts,mpeg,ogg,asf,gif,apng,h264,hevc,m4v,mpegvideo,ivf,obu,mxf,nut,yuv4mpegpipe"
_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
# Before 19, PyAV refuses a file whose title is not UTF-8 unless told not to.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if Version(av.__version__).major < 19 else {}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # by their numbers in ITU-T H.273
_STATE_DURATION = ("matroska,webm", "flv", "asf", "mxf")  # FFmpeg estimates that of most other containers
_CLOCKS_JUMP = ("mpegts", "mpeg")  # where recordings were joined; players close gaps over _LONGEST_GAP
_LONGEST_GAP = 10  # seconds
_MUXING_DELAY = 0.25  # seconds by which a muxer may start the sound before the picture


class _Video:
    """The pictures of an open file."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.container, self.stream, self.decoder = container, stream, stream.codec_context
        has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
        if has_alpha and self.decoder.name in _ALPHA_DECODERS:
            self.decoder = av.VideoCodecContext.create(_ALPHA_DECODERS[self.decoder.name], "r")  # type: ignore[assignment]
        stream.codec_context.thread_count = self.decoder.thread_count = 1  # there is a worker for each core already

    def frames(self) -> Iterator[av.VideoFrame]:
        for packet in self.container.demux(self.stream):
            yield from self.decoder.decode(packet)

    def seek(self, time: int) -> None:
        self.container.seek(time, stream=self.stream)
        self.decoder.flush_buffers()


class _Packets(NamedTuple):
    times: np.ndarray | None  # of the pictures, in the stream's units; None where they cannot be trusted
    keys: np.ndarray
    end: float = np.inf  # the second at which the last of all streams ends


@dataclass(frozen=True)
class _Survey:
    look: MediaInfo  # the size and the orientation
    timeline: Timeline
    packets: _Packets
    promised: float  # the duration in its header, if the file falls short of it; else 0


def probe_video(stored: Stored, stamp: int, start: float, end: float) -> MediaInfo:
    survey = _survey(stored, stamp)
    if survey.promised and end > (last := survey.timeline.seconds[-1]):
        raise DHPError(
            f"it is cut short: its pictures end at {last:.2f} s of {survey.promised:.2f} s. Copy it again, or give "
            'an "end" within what is left'
        )
    info, (times, keys, _) = survey.timeline.cut(survey.look, start, end), survey.packets
    if times is None:
        return info
    times = times[info.first : info.first + info.pictures]
    low, high = np.searchsorted(keys, times[[0, -1]], side="right")
    return info._replace(times=pack(times), keys=pack(keys[max(0, low - 1) : high]))


def read_video(stored: Stored, info: MediaInfo, pictures: Sequence[int]) -> Iterator[np.ndarray]:
    """The given pictures, which ascend, as a player shows them: uint8 [height, width, 3]."""
    reformatter = VideoReformatter()
    for frame in _seek_frames(stored, info, pictures) if info.times else _count_frames(stored, info, pictures):
        yield _as_shown(frame, info, reformatter)


def _as_shown(frame: av.VideoFrame, info: MediaInfo, reformatter: VideoReformatter) -> np.ndarray:
    height, width = (info.width, info.height) if info.turns % 2 else (info.height, info.width)
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    picture = reformatter.reformat(frame, width, height, "rgba" if has_alpha else "rgb24", threads=1).to_ndarray()
    if has_alpha:
        picture = on_white(picture)
    if info.mirrored or info.turns:
        picture = np.rot90(picture[:, ::-1] if info.mirrored else picture, info.turns)
    return np.ascontiguousarray(picture)


@contextmanager
def _opened(stored: Stored) -> Iterator[_Video]:
    options = {"max_pixels": str(MAX_PIXELS)}
    file = io.BytesIO(stored) if isinstance(stored, bytes) else f"file:{stored}"
    try:
        container = av.open(file, "r", options=options, container_options=_OPTIONS, **_LENIENT)
    except (ValueError, EOFError):
        raise DHPError("it is damaged, or not a video in a known container (playlists are refused)") from None
    with container:
        stills = Disposition.attached_pic | Disposition.timed_thumbnails
        streams = [each for each in container.streams.video if not each.disposition & stills and each.codec_context]
        if not streams:
            raise DHPError("it has no video stream that can be decoded (cover art is none)")
        stream = next((each for each in streams if each is container.streams.best("video")), streams[0])
        check_pixels(stream.codec_context.height, stream.codec_context.width)
        check_pictures(len(stream.index_entries))
        yield _Video(container, stream)


@lru_cache(maxsize=8)  # clips of one long video tend to stand together
def _survey(stored: Stored, stamp: int) -> _Survey:
    with _opened(stored) as video:
        container, stream, name = video.container, video.stream, video.container.format.name
        frame = next(container.decode(stream), None)
        if frame is None:
            raise DHPError("it has no frame that can be decoded")
        look = _look(frame, stream)
        _as_shown(frame, look, VideoReformatter())  # colours that cannot be converted must fail now, not in training
        # AVI has no presentation times, so FFmpeg guesses those of reordered frames, and not always rightly.
        first = None if name == "avi" and stream.codec_context.has_b_frames else frame.pts
        packets = None if first is None else _times_from_table(container, stream, first)
        unit, rate = float(stream.time_base or 1), float(stream.average_rate or stream.guessed_rate or 25)
        listed, duration = stream.frames, (container.duration or 0) / av.time_base
        # A player's clock starts with the sound, if that comes first.
        sounds = [
            each.start_time * float(each.time_base or 0)
            for each in container.streams.audio
            if each.start_time is not None
        ]
        lead = (first or 0) * unit - max(0, min(sounds, default=np.inf))
    packets = packets or _times_from_packets(stored, first)
    if packets.times is None:
        with _opened(stored) as video:
            seconds = np.arange(sum(1 for _ in video.frames())) / rate
    else:
        seconds = (packets.times - packets.times[0]) * unit
        if name in _CLOCKS_JUMP and ((steps := np.diff(seconds, prepend=0)) > max(_LONGEST_GAP, 2 / rate)).any():
            seconds = np.where(steps > _LONGEST_GAP, 1 / rate, steps).cumsum()
    if len(seconds) != listed:
        rate = average_rate(seconds, rate)
    cut_short = name in _STATE_DURATION and duration - packets.end > 0.5 + 2 / rate
    timeline = Timeline(seconds + lead if lead > _MUXING_DELAY else seconds, rate)
    return _Survey(look, timeline, packets, duration if cut_short else 0)


def _look(frame: av.VideoFrame, stream: av.VideoStream) -> MediaInfo:
    """The size and orientation at which a player shows this frame."""
    if frame.color_trc in _HDR_TRANSFERS:
        raise DHPError(
            f"it is HDR ({_HDR_TRANSFERS[frame.color_trc]}), and would look washed out: convert it to SDR, as with "
            "ffmpeg -vf scale=out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709"
        )
    height, width = frame.height, max(1, round(frame.width * float(stream.sample_aspect_ratio or 1)))
    check_pixels(height, max(width, frame.width))
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    # It moves the point (x, y) to (a x + c y, b x + d y), where y runs downwards.
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if mirrored := a * d < b * c:
        a, b = -a, -b
    degrees = float(np.degrees(np.arctan2(-b, a)))
    if abs(degrees - 90 * (turns := round(degrees / 90))) > 1:
        raise DHPError(f"it is to be shown turned by {degrees:.0f} degrees: encode it again, which applies the turn")
    size = (width, height) if turns % 2 else (height, width)
    return MediaInfo(*size, turns=turns % 4, mirrored=mirrored)


def _times_from_table(container: InputContainer, stream: av.VideoStream, first: int) -> _Packets | None:
    """Spares reading a whole MP4 whose header lists evenly spaced pictures, if the file's end bears it out."""
    entries = stream.index_entries
    if "mp4" not in container.format.name or len(entries) < 2:
        return None
    table = np.array([(e.timestamp, e.is_keyframe, e.is_discard, e.pos + e.size) for e in entries], np.int64)
    if (lost := table[:, 3] > (container.size or np.inf)).any():
        raise DHPError(f"it is cut short after {lost.argmax()} of {len(table)} frames: copy it again")
    steps = np.diff(table[:, 0])
    if len(table) != stream.frames or steps[0] <= 0 or (steps != steps[0]).any() or table[:, 2].any():
        return None
    times = first + steps[0] * np.arange(len(table))
    container.seek(int(times[-1]), stream=stream)
    tail = sorted(packet.pts or 0 for packet in container.demux(stream) if packet.size)
    if not tail or tail != times[-len(tail) :].tolist():
        return None
    return _Packets(times, times[table[:, 1] > 0])


def _times_from_packets(stored: Stored, first: int | None) -> _Packets:
    """Reads the file through without decoding. `first` is the first picture's timestamp, if it can be trusted."""
    times: list[int] = []
    keys: list[int] = []
    count, ends = 0, dict[int, int]()
    with _opened(stored) as video:
        streams, in_avi = video.container.streams, video.container.format.name == "avi"
        for packet in video.container.demux():
            if not packet.size or packet.is_discard:
                continue
            number = packet.stream_index
            if packet.is_corrupt and (in_avi or number == video.stream.index):
                raise DHPError(f"it is cut short or damaged after {count} frames: copy or remux it")
            ends[number] = max(ends.get(number, 0), (packet.pts or packet.dts or 0) + (packet.duration or 0))
            if number != video.stream.index:
                continue
            check_pictures(count := count + 1)
            if packet.pts is None:
                first = None
            elif first is not None and packet.pts >= first:
                times.append(packet.pts)
                if packet.is_keyframe:
                    keys.append(packet.pts)
            elif packet.is_keyframe and keys:  # a second recording, whose clock starts earlier
                first = None
        end = max((time * float(streams[number].time_base or 0) for number, time in ends.items()), default=0)
    ordered = np.unique(times)
    trusted = first is not None and 0 < len(ordered) == len(times) and keys == sorted(keys)
    return _Packets(ordered if trusted else None, np.array(keys, np.int64), end)


def _count_frames(stored: Stored, info: MediaInfo, pictures: Sequence[int]) -> Iterator[av.VideoFrame]:
    with _opened(stored) as video:
        frames = enumerate(video.frames())
        for picture in pictures:
            frame = next((frame for number, frame in frames if number == info.first + picture), None)
            if frame is None:
                raise DHPError(f"it ends before frame {info.first + picture}")
            yield frame


def _seek_frames(stored: Stored, info: MediaInfo, pictures: Sequence[int]) -> Iterator[av.VideoFrame]:
    times, keys = unpack(info.times), unpack(info.keys)
    done = 0
    with _opened(stored) as video:
        frames, position = video.frames(), None
        for picture in pictures:
            wanted = int(times[picture])
            key = int(np.searchsorted(keys, wanted, side="right")) - 1
            if key >= 0 and (info.first + picture > 0 if position is None else keys[key] > position):
                if position is None and video.decoder.name == "h264":
                    # Only the first packet names the encoder, and the decoder needs that to undo old x264's faults.
                    video.decoder.decode(next(video.container.demux(video.stream)))
                # Some containers land after the key frame that was asked for, so the one before is tried too.
                for target in keys[max(0, key - 1) : key + 1][::-1]:
                    video.seek(int(target))
                    frames = video.frames()
                    if (frame := _advance(frames, wanted)) is not None:
                        break
            else:
                frame = _advance(frames, wanted)
            if frame is None:
                break
            yield frame
            position, done = wanted, done + 1
    if done < len(pictures):
        yield from _scan_frames(stored, info, times, pictures[done:])


def _advance(frames: Iterator[av.VideoFrame], wanted: int) -> av.VideoFrame | None:
    frame = next((frame for frame in frames if frame.pts is not None and frame.pts >= wanted), None)
    return frame if frame is not None and frame.pts == wanted else None


def _scan_frames(
    stored: Stored, info: MediaInfo, times: np.ndarray, pictures: Sequence[int]
) -> Iterator[av.VideoFrame]:
    """Reads from the start, where seeking fails. A lone packet that shows nothing leaves the last picture up."""
    with _opened(stored) as video:
        frames = (frame for frame in video.frames() if frame.pts is not None)
        shown, coming = None, next(frames, None)
        for picture in pictures:
            while coming is not None and coming.pts <= times[picture]:
                shown, coming = coming, next(frames, None)
            if shown is None or (picture > 0 and shown.pts < times[picture - 1]):
                raise DHPError(f"frame {info.first + picture} is missing from it")
            yield shown
