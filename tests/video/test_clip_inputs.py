import io

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.media.images import ImageError
from keras_janus.media.inputs import input_pixels
from keras_janus.media.preprocessing import Preprocessing

pytest.importorskip("av")
from tests.video.films import write

SHAPE = (4, 16, 16, 3)
RECIPE = Preprocessing((16, 16), resize=20)
FRAMES = np.random.default_rng(0).integers(256, size=(4, 40, 60, 3), dtype=np.uint8)
CLIP = np.stack(
    [Image.fromarray(frame).resize((30, 20), Image.Resampling.BILINEAR) for frame in FRAMES]
)[:, 2:18, 7:23]


def png(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def film(tmp_path):
    return write(tmp_path / "film.mkv", FRAMES, codec="ffv1")  # Lossless.


@pytest.fixture
def spellings(film):
    lists = [[convert(frame) for frame in FRAMES] for convert in (np.array, Image.fromarray, png)]
    return [film, str(film), film.read_bytes(), FRAMES, *lists]


def test_every_spelling_of_a_clip_gives_the_same_pixels(spellings):
    for source in spellings:
        np.testing.assert_array_equal(input_pixels(source, RECIPE, SHAPE), CLIP)


def test_a_clip_of_the_models_shape_is_not_cropped_again():
    assert input_pixels(CLIP, RECIPE, SHAPE) is CLIP
    for frames in (list(CLIP), [png(frame) for frame in CLIP]):
        np.testing.assert_array_equal(input_pixels(frames, RECIPE, SHAPE), CLIP)


def test_frames_are_thinned_or_repeated_evenly():
    np.testing.assert_array_equal(input_pixels(FRAMES.repeat(3, axis=0), RECIPE, SHAPE), CLIP)
    np.testing.assert_array_equal(input_pixels(FRAMES[:2], RECIPE, SHAPE), CLIP[[0, 0, 1, 1]])


def test_a_greyscale_model_gets_one_channel(film):
    grey = Preprocessing((16, 16), resize=20, mean=(0.5,), std=(0.5,))
    for source in (film, CLIP):
        pixels = input_pixels(source, grey, (4, 16, 16, 1))
        np.testing.assert_allclose(pixels[..., 0], CLIP @ [0.299, 0.587, 0.114], atol=2)


def test_the_pixel_limit_holds_for_each_frame(film):
    for source in (film.read_bytes(), [png(frame) for frame in FRAMES]):
        assert input_pixels(source, RECIPE, SHAPE, max_pixels=2400).shape == SHAPE
        with pytest.raises(ImageError, match="60 x 40 pixels are past the limit of 2,399"):
            input_pixels(source, RECIPE, SHAPE, max_pixels=2399)


def test_a_frame_far_past_the_limit_is_named_as_such(tmp_path):
    path = write(tmp_path / "large.mp4", [np.zeros((720, 1280, 3), np.uint8)])
    with pytest.raises(ImageError, match="past the limit of 1,000"):
        input_pixels(path.read_bytes(), RECIPE, SHAPE, max_pixels=1000)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (FRAMES[0], r"Received: ndarray of shape \(40, 60, 3\)"),
        (png(FRAMES[0]), "not a video"),
        ([], "no frames"),
        (CLIP.astype("float32"), "dtype=float32"),
    ],
    ids=["array", "encoded", "empty", "float"],
)
def test_what_is_not_a_clip_is_refused(source, cause):
    with pytest.raises(ImageError, match=cause):
        input_pixels(source, RECIPE, SHAPE)


def test_a_video_model_preprocesses_one_clip_or_several(spellings):
    model = kj.ViT(SHAPE, 8, 1, 2, 8, tubelet_size=2, preprocessing={"resize": 20})
    cases = [(source, 1) for source in spellings]
    cases += [(spellings, len(spellings)), (np.stack([FRAMES] * 2), 2), ([], 0)]
    for sources, count in cases:
        batch = model.preprocess(sources)
        assert batch.dtype == np.float32
        np.testing.assert_allclose(batch, (CLIP / 127.5 - 1)[None].repeat(count, 0), atol=1e-6)
