"""Videos come out as a player shows them, and when it does, or are refused."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from megatron_dhp.data.media import files
from megatron_dhp.data.processors import load_processor
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from tests.data.helpers import corpus_of, every_frame, picture, pictures_of, text_of, video_record, write_video
from tests.data.test_media import probe, read

MILLISECOND = Fraction(1, 1000)


def write(path, frames, codec="libx264", times=None, sound=0, prepare=None, **settings):
    """`times` are in milliseconds, `sound` is the seconds of it, and `settings` are the encoder's attributes."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.width, stream.codec_context.height = frames[0].width, frames[0].height
        stream.codec_context.time_base, stream.codec_context.thread_count = MILLISECOND, 1
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        audio = sound and container.add_stream("aac", rate=8000, layout="mono")
        for time, frame in zip(times or range(0, 100 * len(frames), 100), frames, strict=True):
            frame.pts, frame.time_base = time, MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


def frames_of(array, count=1, format="rgb24"):
    return [av.VideoFrame.from_ndarray(array, format) for _ in range(count)]


def numbered(count):
    """A frame's grey is three times its number."""
    return [frames_of(np.full((64, 64, 3), 3 * number, np.uint8))[0] for number in range(count)]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_turns_and_mirrors(degrees, hflip, vflip, tmp_path):
    def orient(stream):
        stream.set_display_rotation(degrees, hflip=hflip, vflip=vflip)

    path = write(tmp_path / "a.mp4", frames_of(picture(32, 64)), prepare=orient)
    # FFmpeg's -display_hflip and -display_vflip apply after the rotation.
    expected = np.asarray(Image.fromarray(every_frame(path)[0]).rotate(degrees, expand=True))
    expected = expected[:: -1 if vflip else 1, :: -1 if hflip else 1]
    assert probe(path)[:2] == expected.shape[:2]
    np.testing.assert_array_equal(read(path, [0])[0], expected)


@pytest.mark.parametrize(("name", "degrees"), [("a.mp4", 0), ("a.mkv", 0), ("a.mp4", 90)])
def test_pixels_that_are_not_square(name, degrees, tmp_path):
    halves = np.zeros((32, 48, 3), np.uint8)
    halves[:, 24:] = 255
    path = write(
        tmp_path / name,
        frames_of(halves),
        prepare=lambda stream: degrees and stream.set_display_rotation(degrees),
        sample_aspect_ratio=Fraction(4, 3),
    )
    expected = np.rot90(np.tile(np.arange(64) >= 32, (32, 1)), degrees // 90)
    assert probe(path)[:2] == expected.shape
    np.testing.assert_array_equal(read(path, [0])[0][..., 0] > 127, expected)


@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("full", [False, True])
def test_colour_matrices_and_ranges(matrix, red, blue, full, tmp_path):
    r, g, b = np.array([200, 60, 30]) / 255
    y = red * r + blue * b + (1 - red - blue) * g
    chroma = 128 + (255 if full else 224) * np.array([(b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)])
    planes = np.round([255 * y if full else 16 + 219 * y, *chroma]).astype(np.uint8)[:, None, None]
    (frame,) = frames_of(np.tile(planes, (1, 32, 32)), format="yuv444p")
    frame.colorspace, frame.color_range = matrix, 1 + full
    path = write(tmp_path / "a.mkv", [frame], "ffv1", pix_fmt="yuv444p", colorspace=matrix, color_range=1 + full)
    np.testing.assert_allclose(read(path, [0])[0][0, 0], (200, 60, 30), atol=2)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.mov", "qtrle", "argb"), ("a.mkv", "ffv1", "yuva420p"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_transparency_is_white(name, codec, pixels, tmp_path):
    black = np.zeros((32, 32, 4), np.uint8)
    black[:, 16:, 3] = 255
    path = write(tmp_path / name, frames_of(black, 12, "rgba"), codec, pix_fmt=pixels, gop_size=4)
    for frame in read(path, [0, 10]):
        np.testing.assert_allclose(frame[0, [0, -1], 0], (255, 0), atol=3)


def test_what_cannot_be_shown_rightly_is_refused(tmp_path):
    still = frames_of(picture(32, 32))
    for name, settings, message in [
        ("pq.mp4", {"color_trc": 16}, r"HDR \(PQ\).*convert it"),
        ("hlg.mkv", {"color_trc": 18}, r"HDR \(HLG\)"),
        ("tilted.mp4", {"prepare": lambda stream: stream.set_display_rotation(30)}, "turned by 30 degrees"),
    ]:
        with pytest.raises(DHPError, match=message):
            probe(write(tmp_path / name, still, **settings))


def test_cover_art_is_no_video(tmp_path):
    def as_cover(stream):
        stream.disposition = av.stream.Disposition.attached_pic.value

    path = write(tmp_path / "a.mp4", frames_of(picture(32, 32)), "png", sound=1, prepare=as_cover, pix_fmt="rgb24")
    with pytest.raises(DHPError, match="cover art"):
        probe(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_frames_at_a_variable_rate_have_their_true_times(name, tmp_path, qwen):
    times = [*range(0, 5000, 100), *range(5000, 45000, 4000)]
    write(tmp_path / name, numbered(len(times)), times=times)
    smolvlm = load_processor(write_tiny_model(tmp_path / "model", "smolvlm"))
    for start, end in ((0, 99), (4, 30), (10, 20)):
        for processor in (qwen, smolvlm):
            corpus = corpus_of(tmp_path, [video_record(name, start=start, end=end)], processor)
            shown = np.array(times)[np.round(pictures_of(corpus, 0)[:, 0, 0, 1] / 3).astype(int)] / 1000
            true, text = np.maximum(shown - start, 0), text_of(corpus, 0)
            assert true[0] == 0  # the frame that is up at the start is in
            if processor is qwen:
                stamps = np.array(re.findall(r"<([\d.]+) seconds>", text), float)
                np.testing.assert_allclose(stamps, true.reshape(-1, 2).mean(1), atol=0.051)
            else:
                assert list(map(int, re.findall(r"from 00:(\d\d):", text))) == true.astype(int).tolist()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_the_clock_starts_with_the_sound(name, tmp_path):
    path = write(tmp_path / name, numbered(20), times=range(3000, 5000, 100), sound=5)
    np.testing.assert_allclose(probe(path).seconds([0, 19], 2), [3, 4.9], atol=0.15)
    assert read(path, [0], start=4)[0][0, 0, 1] / 3 == pytest.approx(10, abs=2.5)


def test_a_jump_in_a_broadcasts_clock_is_closed(tmp_path):
    path = write(tmp_path / "a.ts", numbered(20), times=[*range(0, 1000, 100), *range(600_000, 601_000, 100)])
    assert probe(path).seconds([19], 2) == [pytest.approx(1.9, abs=0.03)]
    assert read(path, [15])[0][0, 0, 1] == pytest.approx(45, abs=2)


def test_recordings_that_were_joined_lose_no_frame_in_silence(tmp_path):
    late, early = (
        write(tmp_path / "a.ts", numbered(10), times=range(t, t + 1000, 100)).read_bytes() for t in (5000, 0)
    )
    (tmp_path / "a.ts").write_bytes(late + early)
    with pytest.raises(DHPError, match="remux it"):
        probe(tmp_path / "a.ts")


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.flv"])
def test_sound_may_outlast_the_picture(name, tmp_path, qwen):
    write(tmp_path / name, numbered(20), sound=10)
    corpus = corpus_of(tmp_path, [video_record(name)], qwen)
    assert "cut short" not in "".join(corpus.summary())
    assert pictures_of(corpus, 0)[-1, 0, 0, 1] == pytest.approx(57, abs=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {"muxer": {"movflags": "faststart"}}), ("a.mp4", {}), ("a.mkv", {}), ("a.avi", {"codec": "mpeg4"})],
)
def test_a_video_that_is_cut_short_is_refused(name, options, tmp_path):
    data = write_video(tmp_path / name, 80, **options).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(DHPError, match=r"cut short|damaged"):
        probe(tmp_path / name)
    if name == "a.mkv":
        assert probe(tmp_path / name, end=2).pictures == 20


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_the_limit_on_frames(name, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PICTURES", 10)
    with pytest.raises(DHPError, match="over the limit of 10 frames"):
        probe(write_video(tmp_path / name, 11))
