"""The pixels that examples/web gives a model, against Pillow's."""

import base64
import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import keras_janus as kj
from keras_janus.media.images import load_image
from keras_janus.media.preprocessing import Preprocessing
from tests.conftest import DATA
from tests.portable.browser import NEEDS, READY, chromium, classify, open_page, page_server
from tests.portable.support import described

pytestmark = pytest.mark.skipif(not READY, reason=NEEDS)
FITTED = """async ([file, fit, channels]) => {
    const [{readPhoto}, {fitted}] = [await import("./photo.js"), await import("./pixels.js")];
    const image = await readPhoto(new Blob([Uint8Array.from(atob(file), (x) => x.charCodeAt(0))]));
    return btoa(Array.from(fitted(image, fit, channels), (x) => String.fromCharCode(x)).join(""));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def fitted(browser):
    with page_server(DATA / "formats" / "portable-v1.tflite") as url, browser.new_page() as page:
        page.goto(url)

        def run(content, fit, channels=3):
            got = page.evaluate(FITTED, [base64.b64encode(content).decode(), fit, channels])
            return np.frombuffer(base64.b64decode(got), np.uint8).reshape(*fit["size"], 3)

        yield run


def noise(*shape):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def unresized(image):
    return {"size": image.size[::-1], "resize": None, "interpolation": "bilinear"}


@pytest.mark.parametrize("interpolation", [x.name.lower() for x in Image.Resampling])
def test_each_filter_gives_pillows_pixels(fitted, interpolation):
    tall, wide = ((700, 260), (32, 40)), ((260, 300), (40, 32))
    for shape, size in [tall, wide, ((9, 14), (33, 21)), ((48, 64), (48, 24))]:
        image, fit = noise(*shape, 3), {"size": size, "resize": None}
        wanted = image.resize(size[::-1], Image.Resampling[interpolation.upper()])
        got = fitted(encoded(image), {**fit, "interpolation": interpolation})
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("round_crop", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_files_fit_gives_pythons_crop(fitted, tmp_path, round_crop, channels):
    norm = {"mean": (0.5,) * channels, "std": (0.5,) * channels}
    for size, resize in [((32, 32), 35), ((24, 40), 30), ((32, 32), (39, 27))]:
        recipe = Preprocessing(size, resize, "bicubic", round_crop=round_crop, **norm)
        model = kj.ViT(
            (*size, channels), 8, 1, 1, 8, num_classes=2, preprocessing=recipe.get_config()
        )
        fit = described(kj.export_tflite(model, tmp_path / "m.tflite", portable=True))["fit"]
        for shape in [(61, 97), (113, 49), (49, 49)]:
            content = encoded(noise(*shape, 3))
            wanted = np.broadcast_to(recipe.pixels(content), (*size, 3))
            np.testing.assert_array_equal(fitted(content, fit, channels), wanted)


@pytest.mark.parametrize("kind", ["webp", "jpeg", "png"])
def test_each_exif_turn_is_made_once(fitted, kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif.update({ExifTags.Base.Make: "A camera", ExifTags.Base.Orientation: orientation})
        content = encoded(noise(17, 24, 3), kind, exif=exif, lossless=True, subsampling=0)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        np.testing.assert_allclose(fitted(content, unresized(upright)), upright, atol=2)


def test_a_webp_whose_exif_is_cut_short_stays_as_stored(fitted):
    image = noise(17, 24, 3)
    for exif in (b"II", b"II*\0\xff\0\0\0", b"II*\0\x08\0\0\0\x05\0\x12\x01"):
        content = encoded(image, "webp", exif=exif, lossless=True)
        np.testing.assert_array_equal(fitted(content, unresized(image)), image)


def test_transparent_parts_lie_on_white(fitted):
    image = noise(300, 20, 4)
    wanted = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    got = fitted(encoded(image), unresized(image))
    np.testing.assert_allclose(got.astype(int), wanted, atol=1)


@pytest.mark.parametrize(("colour_type", "channels"), [(2, 3), (4, 2), (6, 4)])
def test_a_16_bit_png_that_is_taken_has_pythons_pixels(fitted, colour_type, channels):
    values = np.random.default_rng(0).integers(0, 65536, (9, 11, channels)).astype(">u2")
    if channels != 3:
        values[..., -1] = 65535
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", 11, 9, 16, colour_type),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND",
    )
    content = b"\x89PNG\r\n\x1a\n"  # Pillow writes none of these.
    for chunk in chunks:
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    wanted = load_image(content)
    np.testing.assert_array_equal(fitted(content, unresized(wanted)), wanted)


@pytest.mark.parametrize("shape", [(8, 32767), (32767, 8)])
def test_the_longest_side_that_is_taken_has_pillows_pixels(fitted, shape):
    image, fit = noise(*shape, 3), {"size": (16, 16), "resize": None, "interpolation": "bilinear"}
    wanted = image.resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(fitted(encoded(image), fit).astype(int), wanted, atol=1)


@pytest.mark.real_model
@pytest.mark.skipif(
    "KERAS_JANUS_DATA" not in os.environ,
    reason="KERAS_JANUS_DATA must name the reference data, whose images cannot be shipped",
)
def test_real_photos_get_the_labels_of_classify(browser, fitted, tmp_path):
    """On every twentieth photo."""
    photos = sorted(Path(os.environ["KERAS_JANUS_DATA"], "imagenet-val", "eval").iterdir())[::20]
    model = kj.ViT.from_preset("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    path = kj.export_tflite(model, tmp_path / "model.tflite", portable=True)
    bundle = kj.export_bundle(model, tmp_path / "bundle", quantize=None)
    with page_server(path) as url, open_page(browser, url) as page, kj.Client(bundle) as client:
        for photo in photos:
            got = fitted(photo.read_bytes(), described(path)["fit"])
            np.testing.assert_array_equal(got, model.preprocessing.pixels(photo))
            assert classify(page, photo)["label"] == client.classify(photo).label
