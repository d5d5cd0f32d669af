"""A photo is turned upright once, whatever holds its orientation and whatever is done with it."""

import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from keras_janus.media.images import load_image
from keras_janus.media.inputs import input_pixels
from keras_janus.media.preprocessing import Preprocessing, crop

# How a camera that writes each orientation stores an upright picture, by the EXIF standard.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
# Six blocks of different greys, so that every turn and mirror image is far from it.
UPRIGHT = np.kron([[0, 100], [200, 50], [150, 250]], np.ones((32, 32)))
UPRIGHT = np.dstack([UPRIGHT] * 3).astype(np.uint8)
XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF><rdf:Description tiff:Orientation="{}"/>'
    "</rdf:RDF></x:xmpmeta>"
)
FORMS = [
    *[(kind, "exif") for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")],
    *[(kind, holder) for kind in ("JPEG", "PNG", "WEBP", "TIFF") for holder in ("xmp", "both")],
    ("HEIF", "both"),
    ("PNG", "text"),
]


def photo_file(orientation, kind="JPEG", holder="exif"):
    exif, xmp, options = Image.Exif(), XMP.format(orientation), {}
    exif[0x0112] = orientation
    if holder in ("exif", "both"):
        options["exif"] = exif.tobytes()
    if kind == "PNG":
        options["pnginfo"] = text = PngImagePlugin.PngInfo()
        if holder == "text":  # As ImageMagick writes it.
            text.add_text("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}")
        elif holder != "exif":
            text.add_itxt("XML:com.adobe.xmp", xmp)
    elif kind == "TIFF":
        options = {"tiffinfo": {0x0112: orientation} if holder != "xmp" else {}}
        options["tiffinfo"] |= {700: xmp.encode()} if holder != "exif" else {}
    elif holder != "exif":
        options["xmp"] = xmp.encode()
    pillow_heif.register_heif_opener()
    stored = Image.fromarray(np.ascontiguousarray(STORED[orientation](UPRIGHT)))
    stored.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_shows(image, expected):
    assert np.shape(image) == expected.shape
    assert np.abs(np.asarray(image, float) - expected).mean() < 4


@pytest.mark.parametrize(("kind", "holder"), FORMS)
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_once(orientation, kind, holder):
    data = photo_file(orientation, kind, holder)
    for source in (data, Image.open(io.BytesIO(data))):
        image = load_image(source)
        assert_shows(image, UPRIGHT)
        assert_shows(load_image(image), UPRIGHT)
        assert_shows(load_image(crop(image, (0, 0, 1, 2 / 3))), UPRIGHT[:64])
        assert_shows(load_image(ImageOps.mirror(image)), UPRIGHT[:, ::-1])
        assert_shows(ImageOps.exif_transpose(image.copy()), UPRIGHT)
        assert_shows(load_image(source), UPRIGHT)


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_callers_image_keeps_its_metadata(orientation):
    given = Image.open(io.BytesIO(photo_file(orientation, holder="both")))
    before = dict(given.info)
    load_image(given)
    assert (given.info, given.getexif()[0x0112]) == (before, orientation)


def test_an_orientation_that_the_caller_removed_does_not_return_in_a_crop():
    given = Image.open(io.BytesIO(photo_file(6)))
    del given.getexif()[0x0112]
    assert_shows(load_image(crop(load_image(given), (0, 0, 1, 1))), STORED[6](UPRIGHT))


@pytest.mark.parametrize("orientation", STORED)
def test_a_clip_of_jpeg_frames_is_upright(orientation):
    clip = input_pixels([photo_file(orientation)] * 2, Preprocessing((48, 32)), (2, 48, 32, 3))
    assert_shows(clip[1], UPRIGHT[::2, ::2])


def test_every_training_view_is_that_of_the_upright_photo(tmp_path):
    from keras_janus.training.photos import Photos

    views = []
    for orientation in STORED:
        (path := tmp_path / f"{orientation}.png").write_bytes(photo_file(orientation, "PNG"))
        views.append(Photos([path], Preprocessing((32, 32)), (32, 32, 3)).read(range(6))[1])
    np.testing.assert_array_equal(views, [views[0]] * 8)
