import json

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.media.preprocessing import Preprocessing
from tests.checkpoints.inputs import PROCESSORS, TIMM_RECIPES, TINY, photo


def assert_pixels(folder, expected):
    pixels = kj.ViT.from_preset(folder).preprocessing.batch([photo(0), photo(1)])
    np.testing.assert_allclose(pixels, expected, atol=1e-5)


@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_are_transformers(name, edited, references):
    family, config = PROCESSORS[name]
    folder = edited(family)
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    assert_pixels(folder, references[f"pixels/{name}"])


def test_the_processor_may_be_nested_in_processor_config(edited, references):
    folder = edited("dinov2")
    (folder / "preprocessor_config.json").unlink()
    config = {"image_processor": PROCESSORS["dinov2_new"][1]}
    (folder / "processor_config.json").write_text(json.dumps(config))
    assert_pixels(folder, references["pixels/dinov2_new"])


@pytest.mark.parametrize("name", TIMM_RECIPES)
def test_pixels_are_timms(name, edited, references):
    folder = edited("timm_deit3", pretrained_cfg=TIMM_RECIPES[name])
    assert_pixels(folder, references[f"pixels/{name}"])


def test_a_guessed_recipe_is_announced(edited):
    folder = edited("deit")
    (folder / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match="no preprocessor_config.json"):
        assert kj.ViT.from_preset(folder).preprocessing == Preprocessing((48, 48))


def test_an_override_replaces_only_its_own_keys():
    recipe = kj.ViT.from_preset(TINY / "deit", preprocessing={"resize": 64}).preprocessing
    assert recipe == Preprocessing((48, 48), resize=64, interpolation="bicubic")


def test_a_wide_model_crops_the_same_share_of_a_wide_image():
    image = photo(0).resize((120, 60))
    wide = Preprocessing((16, 16), resize=20).for_size((16, 32))
    expected = np.asarray(image.resize((40, 20), resample=2))[2:18, 4:36]
    np.testing.assert_array_equal(wide.pixels(image), expected)
