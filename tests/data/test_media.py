"""Media as people have it."""

import os
import socket
import struct
import unicodedata
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media import videos
from megatron_dhp.data.media.reader import probe_medium, read_pictures
from megatron_dhp.errors import DHPError
from tests.data.helpers import (
    corpus_of,
    every_frame,
    llava,
    pictures_of,
    text_of,
    video_record,
    write_image,
    write_video,
)

UNEVEN = np.cumsum([0, *[100, 100, 500, 200] * 12]).tolist()
VIDEOS = {
    "reordered.mp4": {"bf": "3"},
    "open-gop.mp4": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:keyint=10"},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "edit-list.mp4": {"times": range(-300, 9000, 100)},
    "variable.mp4": {"times": UNEVEN},
    "variable.mkv": {"times": UNEVEN},
    "late.mkv": {"times": range(5000, 20000, 100)},
    "ntsc.mkv": {"rate": Fraction(30000, 1001)},
    "no-duration.webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "odd.webm": {"codec": "libvpx-vp9", "size": (47, 63), "deadline": "realtime"},
    "plain.avi": {"codec": "mpeg4"},
    "reordered.avi": {"bf": "3"},
    "broadcast.ts": {"bf": "3"},
    "raw.h264": {},
}


def probe(path, kind="video", **keys):
    return probe_medium(Medium(kind, str(path), **keys), "/", {})


def read(path, pictures, kind="video", **keys):
    return list(read_pictures(Medium(kind, str(path), **keys), "/", probe(path, kind, **keys), pictures))


@pytest.mark.parametrize("name", VIDEOS)
def test_seeking_finds_the_frames_that_plain_decoding_does(name, tmp_path):
    path = write_video(tmp_path / name, 45, **VIDEOS[name])
    frames, info = every_frame(path), probe(path)
    assert (info.pictures, info.height, info.width) == (len(frames), *frames[0].shape[:2])
    last = len(frames) - 1
    for wanted in ([0], [last], [9], [10], [1, 2, 19, 20, 21, 38], list(range(len(frames)))):
        np.testing.assert_array_equal(read(path, wanted), [frames[number] for number in wanted])


def test_a_late_frame_is_reached_without_the_middle_of_the_file(tmp_path):
    path = write_video(tmp_path / "clip.mp4", 100, codec="mpeg4")
    frames, info = every_frame(path), probe(path)
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0)][10:80]
    with path.open("r+b") as file:
        for position, size in packets:
            file.seek(position), file.write(b"\xff" * size)
    found = read_pictures(Medium("video", str(path)), "/", info, [2, 95])
    np.testing.assert_array_equal(list(found), [frames[2], frames[95]])
    with pytest.raises(DHPError, match=r"clip\.mp4"):
        list(read_pictures(Medium("video", str(path)), "/", info, [45]))


def test_an_ordinary_mp4_is_sized_without_reading_it_through(tmp_path, monkeypatch):
    monkeypatch.delattr(videos, "_times_from_packets")
    assert probe(write_video(tmp_path / "clip.mp4", 45, bf="3")).pictures == 45


@pytest.mark.parametrize("claimed", [0, 3, 5000])
def test_a_header_that_lies_about_the_count(claimed, tmp_path, qwen):
    data = bytearray(write_video(tmp_path / "true.avi", 40, codec="mpeg4").read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    (tmp_path / "false.avi").write_bytes(data)
    corpus = corpus_of(tmp_path, [video_record("true.avi"), video_record("false.avi")], qwen)
    assert text_of(corpus, 0) == text_of(corpus, 1)
    np.testing.assert_array_equal(pictures_of(corpus, 0), pictures_of(corpus, 1))


@pytest.mark.parametrize(
    ("name", "first", "last"), [("reordered.mp4", 12, 31), ("variable.mkv", 6, 15), ("reordered.avi", 12, 31)]
)
def test_a_start_and_an_end(name, first, last, tmp_path):
    path = write_video(tmp_path / name, 45, **VIDEOS[name])
    assert probe(path, start=1.2, end=3.1).pictures == last - first
    np.testing.assert_array_equal(read(path, range(last - first), start=1.2, end=3.1), every_frame(path)[first:last])
    with pytest.raises(DHPError, match="no frame from 60 s"):
        probe(path, start=60)


def test_ways_to_write_the_same_video(tmp_path, qwen):
    frames = every_frame(write_video(tmp_path / "clip.mp4", 50))
    (tmp_path / "frames").mkdir()
    (tmp_path / "frames" / "._1.png").write_text("what macOS leaves")
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / "frames" / f"{number}.png")
    names = [f"frames/{number}.png" for number in range(10, 40)]
    part = {"type": "video", "video": "clip.mp4", "video_start": 1, "video_end": 4}
    records = [
        video_record(start=1, end=4),
        video_record(start_time="0:01", end_time="4.0"),
        video_record({"path": "clip.mp4", "start": 1, "end": 4}),
        llava([part, {"type": "text", "text": "What?"}]),
        video_record("frames", start=1, end=4, fps=10),
        video_record(names, fps="20/2"),
        llava("<video>What?", videos=[names], fps=10),
    ]
    corpus = corpus_of(tmp_path, records, qwen)
    assert text_of(corpus, 0).count("seconds>") == 3 and "<0.3 seconds>" in text_of(corpus, 0)
    for index in range(len(records)):
        assert text_of(corpus, index) == text_of(corpus, 0)
        np.testing.assert_array_equal(pictures_of(corpus, index), [frames[n] for n in (10, 16, 22, 27, 33, 39)])


def test_frames_whose_order_could_be_two_are_refused(tmp_path):
    for name in ("0.5.png", "1.0.png"):
        write_image(tmp_path / name)
    assert probe(tmp_path).pictures == 2
    write_image(tmp_path / "0.25.png")
    with pytest.raises(DHPError, match=r"'0\.5\.png' and '0\.25\.png' could come first"):
        probe(tmp_path)


def test_every_frame_of_a_folder_is_stamped_and_none_passed_over(tmp_path):
    frames, stamps = [str(write_image(tmp_path / name)) for name in ("1.png", "2.gif", "3.jpg")], {}
    assert probe_medium(Medium("video", str(tmp_path)), "/", stamps).pictures == 3
    assert set(stamps) == {str(tmp_path), *frames}
    (tmp_path / "4.heic").write_bytes(bytes(100))
    with pytest.raises(DHPError, match=r"4\.heic.*known format"):
        probe(tmp_path)


def test_frames_of_unknown_rate_are_all_used_whatever_their_sizes(tmp_path, qwen):
    for number in range(7):
        write_image(tmp_path / "frames" / f"{number:03}.jpg", 64 + 9 * number, 64)
    assert pictures_of(corpus_of(tmp_path, [video_record("frames")], qwen), 0).shape == (8, 64, 64, 3)


def test_max_frames_spreads_over_the_whole_clip_and_is_counted(tmp_path, qwen):
    frames = every_frame(write_video(tmp_path / "clip.mp4", 300, codec="mpeg4", rate=2))
    corpus = corpus_of(tmp_path, [video_record()], qwen)
    pictures = pictures_of(corpus, 0)
    assert len(pictures) == 128
    np.testing.assert_array_equal(pictures[[0, -1]], [frames[0], frames[-1]])
    assert "1 with a video held to 128 frames" in corpus.summary()[-1]


def test_a_video_whose_tags_are_not_utf8(tmp_path):
    path = write_video(tmp_path / "clip.avi", codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert len(read(path, [0, 19])) == 2


def test_paths_as_people_write_them(tmp_path, qwen):
    (root := tmp_path / "my média").mkdir()
    write_video(root / "10:30 été %d #1?.mp4"), write_image(root / "sub" / "café.png")
    images = ["sub/café.png", unicodedata.normalize("NFD", "sub/café.png"), "sub\\café.png"]
    images += [str(root / images[0]), f"file://{root / images[0]}"]
    records = [video_record("10:30 été %d #1?.mp4"), *(llava("<image>", image=name) for name in images)]
    corpus = corpus_of(tmp_path, records, qwen, media_root=root)
    assert [len(pictures_of(corpus, index)) for index in range(len(records))] == [4, 1, 1, 1, 1, 1]


def test_files_that_cannot_be_used(tmp_path):
    for name in ("cut.jpg", "cut.png"):
        data = write_image(tmp_path / name, 200, 200).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    huge = bytearray(write_image(tmp_path / "huge.png").read_bytes())
    huge[16:24] = struct.pack(">II", 12_000, 12_000)
    huge[29:33] = struct.pack(">I", zlib.crc32(huge[12:29]))
    (tmp_path / "huge.png").write_bytes(huge)
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 Ip A1:1 C420jpeg\nFRAME\n")
    (tmp_path / "empty.mp4").touch(), (tmp_path / "folder").mkdir(), os.mkfifo(tmp_path / "pipe.mp4")
    for name, kind, message in [
        ("cut.jpg", "image", "truncated"),
        ("cut.png", "image", "truncated"),
        ("huge.png", "image", "over the limit"),
        ("huge.y4m", "video", "over the limit"),
        ("empty.mp4", "image", "not an image"),
        ("empty.mp4", "video", "not a video"),
        ("folder", "video", "no frames"),
        ("folder", "image", "not a regular file"),
        ("pipe.mp4", "video", "not a regular file"),
    ]:
        with pytest.raises(DHPError, match=f"{name}.*{message}"):
            probe(tmp_path / name, kind)


def test_nothing_opens_a_network_address_or_follows_a_playlist(tmp_path, qwen):
    write_video(tmp_path / "real.ts")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        files = {
            "remote.m3u8": playlist.format(f"http://{host}/a.ts"),
            "disguised.mp4": playlist.format(f"http://{host}/a.ts"),
            "local.m3u8": playlist.format("real.ts"),
            "concat.mp4": "ffconcat version 1.0\nfile real.ts\n",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        names = [*files, f"http://{host}/a.mp4", f"tcp://{host}", f"cache:http://{host}/a.mp4", "concat:real.ts"]
        records = [*map(video_record, names), llava("<image>", image=f"http://{host}/a.png"), video_record("real.ts")]
        records.append(llava([{"type": "image_url", "image_url": {"url": f"http://{host}/a.png"}}]))
        assert len(corpus_of(tmp_path, records, qwen, bad_samples="skip")) == 1
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has called
            listener.accept()


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads as Linux lists them")
def test_reading_a_clip_starts_no_thread(tmp_path):
    path = str(write_video(tmp_path / "clip.mp4"))
    pictures = videos.read_video(path, videos.probe_video(path, 0, 0, 10), [0, 5])
    before = set(os.listdir("/proc/self/task"))
    assert next(pictures).shape == (64, 64, 3)
    assert set(os.listdir("/proc/self/task")) <= before
