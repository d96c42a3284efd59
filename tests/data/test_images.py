"""Images and animations come out as a viewer shows them, or are refused."""

import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from megatron_dhp.errors import DHPError
from tests.data.helpers import corpus_of, picture, pictures_of, text_of, video_record, write_image
from tests.data.test_media import probe, read

RAMP = np.tile(np.linspace(0, 1, 64), (8, 1))


def shown(path):
    (image,) = read(path, [0], "image")
    assert probe(path, "image")[:2] == image.shape[:2]
    return image


def write_animation(path, durations, **options):
    """A frame's grey is five times its number."""
    first, *others = (Image.new("RGB", (64, 64), (5 * number,) * 3) for number in range(len(durations)))
    first.save(path, save_all=True, append_images=others, duration=durations, lossless=True, **options)
    return path


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.jpg"), ("CMYK", "a.jpg"), ("P", "a.png"), ("P", "a.gif"), ("1", "a.bmp"), ("RGB", "a.webp")],
)
def test_colour_modes(mode, name, tmp_path):
    Image.fromarray(picture(31, 45)).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(shown(tmp_path / name), Image.open(tmp_path / name).convert("RGB"))


def test_lab_is_not_taken_for_transparency(tmp_path):
    Image.new("RGB", (4, 4), (200, 60, 30)).convert("LAB").save(tmp_path / "a.tif")
    np.testing.assert_allclose(shown(tmp_path / "a.tif")[0, 0], (200, 60, 30), atol=4)


def test_transparency_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "alpha.png")
    Image.new("LA", (4, 4), (0, 128)).save(tmp_path / "half.png")
    Image.new("P", (4, 4), 0).save(tmp_path / "palette.png", transparency=0)
    Image.fromarray(np.full((4, 4), 0x4000, np.uint16)).save(tmp_path / "deep.png", transparency=0x4000)
    for name, level in (("alpha.png", 255), ("half.png", 127), ("palette.png", 255), ("deep.png", 255)):
        np.testing.assert_array_equal(shown(tmp_path / name), np.full((4, 4, 3), level))


@pytest.mark.parametrize(
    ("name", "white", "dtype"),
    [
        *(("a.png", 2**bits - 1, np.uint16) for bits in (8, 10, 12, 14, 16)),
        ("a.tif", 4095, np.uint16),
        ("a.tif", 65535, ">u2"),
        ("a.tif", 255, np.int32),
        ("a.tif", 1, np.float32),
        ("a.tif", 255, np.float32),
    ],
)
def test_deep_greys_run_from_black_to_white(name, white, dtype, tmp_path):
    Image.fromarray((RAMP * white).astype(dtype)).save(tmp_path / name)
    np.testing.assert_allclose(shown(tmp_path / name)[..., 0], RAMP * 255, atol=1.01)


def test_greys_whose_file_states_white(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 64 8 4095\n" + (RAMP * 400).astype(">u2").tobytes())
    np.testing.assert_allclose(shown(tmp_path / "a.pgm")[..., 0], RAMP * 400 / 4095 * 255, atol=1.01)
    Image.fromarray((RAMP * 65535).astype(np.uint16)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    np.testing.assert_allclose(shown(tmp_path / "a.tif")[..., 0], 255 - RAMP * 255, atol=1.01)


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 3000).astype(np.uint16),
        (RAMP * 2000 - 1000).astype(np.int32),
        (RAMP * 2**20).astype(np.int32),
        (RAMP * 40).astype(np.float32),
        np.where(RAMP > 0.5, np.nan, RAMP).astype(np.float32),
    ],
)
def test_greys_without_a_known_white_are_refused(values, tmp_path):
    Image.fromarray(values).save(tmp_path / "a.tif")
    with pytest.raises(DHPError, match="which is white: convert it to 8 bits"):
        probe(tmp_path / "a.tif", "image")


def test_deep_colours(tmp_path):
    for white in (65535, 4095):
        encoder = av.CodecContext.create("png", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 64, 8, "rgb48be"
        frame = av.VideoFrame.from_ndarray(np.dstack([RAMP * white] * 3).astype(np.uint16), "rgb48be")
        (tmp_path / f"{white}.png").write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    np.testing.assert_allclose(shown(tmp_path / "65535.png")[..., 1], RAMP * 255, atol=1.01)
    with pytest.raises(DHPError, match="may be of fewer bits"):
        probe(tmp_path / "4095.png", "image")


def test_a_profile_with_another_tone_curve_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    curve = srgb.index(b"para")
    linear = srgb[: curve + 8] + struct.pack(">HHI", 0, 0, 1 << 16) + srgb[curve + 16 :]
    for profile, level in ((srgb, 128), (b"damaged", 128), (linear, 255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055))):
        Image.new("RGB", (4, 4), (128,) * 3).save(tmp_path / "a.png", icc_profile=profile)
        np.testing.assert_allclose(shown(tmp_path / "a.png"), level, atol=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_orientations(suffix, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(picture(24, 40)).save(path := tmp_path / f"{orientation}.{suffix}", exif=exif)
        with path.open("rb") as file:
            upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
        assert upright.shape[:2] == ((40, 24) if orientation > 4 else (24, 40))
        np.testing.assert_array_equal(shown(path), upright)


def test_an_orientation_after_the_pixels_of_a_png(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    chunk = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    data = write_image(path := tmp_path / "a.png", 24, 40).read_bytes()
    path.write_bytes(data[:-12] + chunk + data[-12:])
    np.testing.assert_array_equal(shown(path), np.rot90(picture(24, 40), -1))


def test_every_animation_trains_as_the_gif_does(tmp_path, qwen):
    names = [write_animation(tmp_path / f"a.{kind}", [100] * 40).name for kind in ("gif", "webp", "png", "apng")]
    records = [*map(video_record, names), video_record(["a.webp"])]
    corpus = corpus_of(tmp_path, records, qwen)
    assert text_of(corpus, 0).count("seconds>") == 4
    for index in range(len(records)):
        assert text_of(corpus, index) == text_of(corpus, 0)
        assert pictures_of(corpus, index)[:, 0, 0, 0].tolist() == [0, 30, 55, 85, 110, 140, 165, 195]


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_the_times_of_an_animation(name, tmp_path):
    path = write_animation(tmp_path / name, [200, 3000, 50, 500, 100])
    assert probe(path).seconds(range(5), 2) == [0, 0.2, 3.2, 3.25, 3.75]
    assert probe(path, start=1, end=3.5).seconds(range(3), 2) == [0, 2.2, 2.25]
    assert [frame[0, 0, 0] for frame in read(path, [0, 2], start=1, end=3.5)] == [5, 15]
    assert probe(write_animation(path, [0] * 5)).seconds([4], 2) == [0.4]


def test_the_still_at_the_start_of_a_png_is_no_frame(tmp_path):
    first, *others = (Image.new("RGB", (8, 8), (grey,) * 3) for grey in (255, 1, 2))
    first.save(tmp_path / "a.png", save_all=True, append_images=others, default_image=True, duration=100)
    assert [frame[0, 0, 0] for frame in read(tmp_path / "a.png", range(probe(tmp_path / "a.png").pictures))] == [1, 2]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        *((f"a.{suffix}", "image", "an animation: give it as a video") for suffix in ("gif", "webp", "png")),
        ("a.tif", "image", "several pages"),
        ("a.tif", "video", "several pages"),
    ],
)
def test_no_picture_of_a_file_is_dropped(name, kind, message, tmp_path):
    with pytest.raises(DHPError, match=message):
        probe(write_animation(tmp_path / name, [100] * 3), kind)


def test_a_preview_is_no_further_picture(tmp_path):
    whole, small = Image.new("RGB", (32, 16), "white"), Image.new("RGB", (8, 4))
    whole.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[small])
    whole.save(tmp_path / "a.tif", save_all=True, append_images=[small.copy()], tiffinfo={254: 1})
    for name in ("a.jpg", "a.tif"):
        np.testing.assert_array_equal(shown(tmp_path / name), whole)
