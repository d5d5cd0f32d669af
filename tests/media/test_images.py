import io
import json
import re
import struct
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.media.folders import find_inputs
from keras_janus.media.image_files import ImageFileReader
from keras_janus.media.images import load_image
from keras_janus.media.preprocessing import Preprocessing


@pytest.fixture(scope="module")
def clean(photo):
    return np.asarray(Image.open(photo))


def saved(image, kind, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def distance(source, expected):
    return np.abs(np.asarray(load_image(source), float) - expected).mean()


def test_a_mistyped_tag_beside_the_orientation(clean):
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert distance(saved(np.rot90(clean), "JPEG", exif=exif, quality=98), clean) < 3


@pytest.mark.parametrize(
    ("mode", "kind", "tolerance"),
    [
        ("RGB", "BMP", 0),
        ("RGBA", "PNG", 0),
        ("CMYK", "TIFF", 0),
        ("CMYK", "JPEG", 3),
        ("P", "PNG", 20),
        ("P", "TIFF", 20),
        ("RGB", "AVIF", 5),
    ],
)
def test_modes(clean, mode, kind, tolerance):
    assert distance(saved(Image.fromarray(clean).convert(mode), kind), clean) <= tolerance


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_grey_in_8_and_16_bits(clean, kind):
    grey = clean[..., 1]
    assert distance(saved(grey, kind), grey[..., None]) == 0
    assert distance(saved(grey.astype(np.uint16) * 257, kind), grey[..., None]) == 0


def test_transparency_is_on_white(clean):
    alpha = np.full((*clean.shape[:2], 1), 51, np.uint8)
    assert distance(saved(np.dstack([clean, alpha]), "PNG"), 0.2 * clean + 0.8 * 255) < 0.5
    assert distance(saved(Image.new("P", (4, 4)), "GIF", transparency=0), 255) == 0


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(clean, kind):
    data = saved(clean, kind, save_all=True, append_images=[Image.fromarray(255 - clean)])
    assert distance(data, clean) < 8


def test_heic(clean):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(clean)).save(buffer, quality=95)
    assert distance(buffer.getvalue(), clean) < 3


def test_folders_go_by_content_and_name(clean, tmp_path):
    (tmp_path / "sub").mkdir()
    images = ["sub/z", "B.JPG", "猫 é.txt"]
    for name in [*images, "._B.JPG"]:
        (tmp_path / name).write_bytes(saved(clean, "PNG"))
    for name in ["notes.txt", "Thumbs.db", "broken.jpg"]:
        (tmp_path / name).write_text("hello")
    assert set(find_inputs(tmp_path)) == {tmp_path / name for name in [*images, "broken.jpg"]}
    assert all(distance(tmp_path / name, clean) == 0 for name in images)


def png_header(width, height):
    body = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunk = struct.pack(">I", 13) + body + struct.pack(">I", zlib.crc32(body))
    return b"\x89PNG\r\n\x1a\n" + chunk + struct.pack(">I", 1) + b"IDAT"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda _: b"", "empty"),
        (lambda _: b"<html>", "not an image"),
        (lambda a: saved(a, "JPEG")[:-300], "truncated"),
        (lambda a: saved(a, "PNG")[:-900], "truncated"),
        (lambda _: png_header(20_000, 20_000), "limit of 250,000,000"),
    ],
)
def test_errors_name_the_file(clean, tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content(clean))
    with pytest.raises(ValueError, match=rf"bad\.jpg.*{cause}"):
        load_image(tmp_path / "bad.jpg")


def test_a_200_megapixel_photo_loads_and_pillows_limit_stays():
    limit = Image.MAX_IMAGE_PIXELS
    data = saved(Image.new("L", (16320, 12240), 77), "JPEG")
    assert (Preprocessing((48, 48)).pixels(data) == 77).all()
    assert limit == Image.MAX_IMAGE_PIXELS


def test_pillows_limit_is_neither_lifted_nor_applied(clean, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    seen = set()

    class Watched(io.BytesIO):
        def read(self, *size):
            seen.add(Image.MAX_IMAGE_PIXELS)
            return super().read(*size)

    for kind in ("JPEG", "PNG", "TIFF", "BMP", "AVIF"):
        image = ImageFileReader(Watched(saved(clean, kind)), None, 10**6).decode()
        assert image.size == clean.shape[1::-1]
    assert seen == {10}


def test_a_progressive_jpeg_counts_at_its_full_size():
    image, limits = Image.new("RGB", (2000, 1200)), {"min_side": 100, "max_pixels": 10**6}
    for plain in (saved(image, "JPEG"), saved(image, "MPO", save_all=True, append_images=[image])):
        assert load_image(plain, **limits).size == (250, 150)
    progressive = saved(image, "JPEG", progressive=True)
    # A baseline file may also come in several scans, one a channel.
    several_scans = saved(image, "JPEG").replace(b"\xff\xda\0\x0c\x03", b"\xff\xda\0\x08\x01")
    for data in (progressive, several_scans):
        with pytest.raises(ValueError, match="2000 x 1200 pixels are past the limit"):
            load_image(data, **limits)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_header_bounds_the_memory(tmp_path):
    script = """if True:
        import os, sys
        from keras_janus.media.inputs import Preprocessing, decoding_bytes, input_pixels
        def size(key):
            return 1024 * int(open("/proc/self/status").read().split(key)[1].split()[0])
        for path in sys.argv[1:]:
            if os.fork() == 0:
                arguments = open(path, "rb").read(), Preprocessing((48, 48)), (48, 48, 3)
                stated, before = decoding_bytes(*arguments), size("VmRSS:")
                input_pixels(*arguments)
                print(stated / (size("VmHWM:") - before), flush=True)
                os._exit(0)
            os.wait()
    """
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {"a.jpg": "RGB", "b.png": "RGB", "c.png": "RGBA", "d.webp": "RGB", "e.png": "I;16"}
    for name, mode in files.items():
        image = Image.new(mode, (2400, 1600), 5000)
        image.save(tmp_path / name, exif=exif, progressive=True, method=0, compress_level=1)
    output = subprocess.check_output([sys.executable, "-c", script, *map(tmp_path.joinpath, files)])
    assert [1 <= float(ratio) < 3 for ratio in output.split()] == [True] * len(files), output


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(clean, options):
    data = saved(clean[:32, :40], "JPEG", **options)
    for cut in (1, 2):
        assert distance(data[:-cut], np.asarray(Image.open(io.BytesIO(data)))) == 0
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xda]", data)]
    for end in [*markers[:-1], *range(len(data) - 60, len(data) - 4)]:
        with pytest.raises(ValueError, match="Cannot read"):
            load_image(data[:end])


def test_a_dark_sixteen_bit_image_stays_dark_with_a_warning(caplog):
    assert distance(saved(np.full((4, 4), 2570, np.uint16), "PNG"), 10) == 0
    assert "stops at 2570" in caplog.text


def test_only_the_exact_colour_of_a_sixteen_bit_png_is_transparent():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    row = b"\0" + struct.pack(">6H", 256, 512, 768, 256, 512, 769)
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0)
    bodies = [header, b"tRNS" + row[1:7], b"IDAT" + zlib.compress(row), b"IEND"]
    image = load_image(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, bodies)))
    assert np.asarray(image).tolist() == [[[255, 255, 255], [1, 2, 3]]]


def test_a_wholly_transparent_png_is_white(clean):
    assert distance(saved(np.dstack([clean, 0 * clean[..., 0]]), "PNG"), 255) == 0


def test_reduced_decoding_is_close_to_a_full_one(clean):
    data = saved(Image.fromarray(clean).resize((2400, 1600)), "JPEG")
    full = Image.open(io.BytesIO(data)).resize((48, 48), Image.Resampling.BILINEAR)
    assert np.abs(Preprocessing((48, 48)).pixels(data) - np.asarray(full, float)).mean() < 1


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8)])
def test_odd_arrays_are_refused(array):
    with pytest.raises(ValueError, match="uint8"):
        load_image(array)


def test_preprocessing_takes_numpys_numbers():
    half = np.full(3, 0.5, np.float32)
    given = Preprocessing(np.array([8, 8]), np.int64(9), mean=half, std=list(half))
    assert json.dumps(given.get_config()) == json.dumps(Preprocessing((8, 8), 9).get_config())


@pytest.mark.parametrize("resize", [None, 20])
def test_an_array_of_the_models_size_gives_what_its_picture_does(resize):
    array = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    recipe = Preprocessing((16, 16), resize)
    expected, got = recipe.pixels(Image.fromarray(array)), recipe.pixels(array)
    array[:] = 0
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest", "box"])
@pytest.mark.parametrize(
    ("size", "resized", "corner"),
    [
        ((333, 120), (111, 40), (39, 4)),
        ((97, 150), (40, 61), (4, 14)),
        ((23, 17), (54, 40), (11, 4)),
        ((57, 40), (57, 40), (12, 4)),
    ],
)
def test_resizing_only_the_crop_changes_nothing_but_roundings(size, resized, corner, interpolation):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype="u1")
    )
    whole = np.asarray(image.resize(resized, Image.Resampling[interpolation.upper()]), int)
    expected = whole[corner[1] :, corner[0] :][:32, :32]
    recipe = Preprocessing((32, 32), 40, interpolation)
    np.testing.assert_array_equal(recipe.fit(image), expected)
    errors = np.abs(recipe.fit(image, exact=False) - expected)
    assert errors.max() <= 1
    assert errors.mean() < 0.03  # At a simple scale, many values are ties.


def test_a_frame_has_the_exported_models_exact_pixels():
    manifest = BundleFolder.open(Path(__file__).parents[1] / "data/formats/v2/bundle").manifest
    model = replace(manifest.model, preprocessing=Preprocessing((32, 32), 40))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(17, 23, 3), dtype="u1"))
    expected = image.resize((54, 40), Image.Resampling.BILINEAR).crop((11, 4, 43, 36))
    shot = DecodedImage(image, replace(manifest, networks=(model,)))
    np.testing.assert_array_equal(shot.pixels(model), expected)
