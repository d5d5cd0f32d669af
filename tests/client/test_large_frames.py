"""A small network's pixels from a large frame, which is reduced before it is resized."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.network import Origin
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.runtime.profiler import sample_pixels
from tests.workflow.support import RELEASED


@functools.cache
def picture(size):
    return sample_pixels((*size, 3))


def with_small(preprocessing=None):
    manifest = BundleFolder.open(RELEASED / "bundle").manifest
    model = manifest.model
    small = replace(
        model, name="small", origin=Origin.ADDED, preprocessing=preprocessing or model.preprocessing
    )
    return replace(manifest, networks=(model, small)), small


@pytest.mark.parametrize("size", [(720, 1280), (1333, 401), (200, 2500)])
@pytest.mark.parametrize("region", [None, (0.1, 0.2, 1, 0.9)])
@pytest.mark.parametrize("own", [None, Preprocessing((96, 96), 110, "bicubic")])
def test_an_array_and_its_file_give_the_same_pixels(size, region, own):
    (manifest, _), array = with_small(own), picture(size)
    flipped = array[..., ::-1].copy()[..., ::-1]
    sources = Image.fromarray(array), array, flipped, np.asfortranarray(array)
    first, *others = [DecodedImage(source, manifest, region) for source in sources]
    for other in others:
        np.testing.assert_array_equal(other.image, first.image)
        for network in manifest.networks:
            np.testing.assert_array_equal(other.pixels(network), first.pixels(network))


@pytest.mark.parametrize("size", [(720, 1280), (1333, 401)])
@pytest.mark.parametrize("region", [None, (0.1, 0.2, 1, 0.9)])
def test_reducing_shows_the_same_part_of_the_picture(size, region):
    """In a ramp, a shift or a stretch by one pixel of the input would show."""
    manifest, small = with_small(Preprocessing((32, 32), 36, "bicubic"))
    rows, columns = np.meshgrid(*(np.linspace(0, 255, side) for side in size), indexing="ij")
    image = DecodedImage(np.dstack([rows, columns, rows]).astype(np.uint8), manifest, region)
    exact = small.preprocessing.fit(image.image, stretch=bool(region))
    errors = np.abs(image.pixels(small).astype(int) - exact)
    assert errors.max() < 255 / 36
    assert errors.mean() > 0  # So it was reduced.


def test_the_exported_model_keeps_its_exact_pixels():
    (manifest, _), array = with_small(), picture((720, 1280))
    preprocessing = manifest.preprocessing
    assert preprocessing.resize is None
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    expected = Image.fromarray(array).resize(preprocessing.size[::-1], resample)
    np.testing.assert_array_equal(DecodedImage(array, manifest).pixels(manifest.model), expected)
