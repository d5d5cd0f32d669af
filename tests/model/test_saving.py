import json
import pickle
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.export.bundles import model_hash
from tests.checkpoints.inputs import FIXTURES, TINY, noise
from tests.conftest import DATA
from tests.model.make_fixtures import V2, V2_MODELS

RELOAD = """
import sys, numpy as np
{imports}
model = keras.saving.load_model(sys.argv[1])
np.save(sys.argv[3], model(model.preprocess([sys.argv[2]])))
print(model.labels[3], model.schedule.merge)
"""


@pytest.mark.parametrize(
    "imports", ["import keras_janus; import keras", "import keras; import keras_janus"]
)
@pytest.mark.slow
def test_reloads_in_a_fresh_process(tiny_model, photo, tmp_path, imports):
    pruned = kj.prune(tiny_model, alpha=1.0)
    pruned.save(tmp_path / "m.keras")
    arguments = [tmp_path / "m.keras", photo, tmp_path / "out.npy"]
    command = [sys.executable, "-c", RELOAD.format(imports=imports), *arguments]
    assert subprocess.check_output(command, text=True).strip() == "class_3 (8, 4, 2, 1)"
    expected = keras.ops.convert_to_numpy(pruned(pruned.preprocess(photo)))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


def test_a_newer_format_is_refused(tiny_model):
    with pytest.raises(ValueError, match="format 99"):
        kj.ViT.from_config({**tiny_model.get_config(), "format_version": 99})


def test_the_released_bundles_model_keeps_its_hash_and_its_config():
    bundle = BundleFolder.open(DATA / "formats" / "v1" / "bundle")
    model = kj.prune(keras.saving.load_model(bundle.file("cloud")))
    assert model_hash(model) == bundle.manifest.model_hash
    with zipfile.ZipFile(bundle.file("cloud")) as file:
        stored = json.loads(file.read("config.json"))["config"]
    assert model.get_config() == stored | {"format_version": 2, "output_kind": "softmax"}
    model.output_kind = "sigmoid"
    assert model_hash(model) == bundle.manifest.model_hash


def test_the_released_halves_layers_keep_their_configs():
    for half in ("edge", "cloud"):
        path = DATA / "formats" / "v1" / f"{half}.keras"
        with zipfile.ZipFile(path) as file:
            stored = json.loads(file.read("config.json"))["config"]["layers"]
        ours = [layer["config"] for layer in stored if "janus" in layer["module"]]
        model = keras.saving.load_model(path)
        assert ours
        for config in ours:
            again = keras.saving.serialize_keras_object(model.get_layer(config["name"]))["config"]
            del config["dtype"]
            assert {key: again[key] for key in config} == config


# As the first release computed them. No position table of these is interpolated, so no rounding
# can differ between machines.
RELEASED_HASHES = {
    "vit": "83bf33cf81ac98fc",
    "deit": "95c1b4a20160019f",
    "timm": "cd28580f867cd70f",
    "dinov2_headless": "0623ae78932394a1",
    "timm_deit3": "5f843039c8131c93",
    "timm_distilled": "62a8f0eb9b30c338",
    "timm_gap": "0e8c796ee8c7c9be",
    "vit_headless": "88495045e26a6fcc",
}


@pytest.mark.parametrize("name", RELEASED_HASHES)
def test_a_released_checkpoint_keeps_its_hash(name):
    model = kj.ViT.from_preset((FIXTURES if "_" in name else TINY) / name)
    assert model_hash(model).startswith(RELEASED_HASHES[name])


@pytest.mark.parametrize(
    "arguments",
    [{"output_kind": "sigmoid"}, {"mlp_dim": [4]}, {"pooling": "attention"}, {"num_registers": 1}],
    ids=str,
)
def test_a_config_round_trips(arguments):
    config = kj.ViT((4, 4, 3), 2, 1, 1, 4, num_classes=2, **arguments).get_config()
    assert config["format_version"] == 2
    assert kj.ViT.from_config(config).get_config() == config


@pytest.mark.parametrize("name", V2_MODELS)
def test_format_2_opens(name):
    model = keras.saving.load_model(V2 / f"{name}.keras")
    got = keras.ops.convert_to_numpy(model(noise(model.image_shape)))
    np.testing.assert_allclose(got, np.load(V2 / "expected.npz")[name], atol=1e-5)
    assert (model.get_config()["format_version"], model.output_kind) == (2, "sigmoid")


def test_a_keras_file_opens_whatever_modules_it_names(tiny_model, tiny_expected, tmp_path):
    images, saved, moved = tiny_expected["pixels"], tmp_path / "a.keras", tmp_path / "b.keras"
    for model in (kj.prune(tiny_model, 1.0), kj.split(tiny_model, 5, 1.0)[0]):
        model.save(saved)
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(moved, "w") as new:
            assert b'"keras_janus.' in old.read("config.json")
            for name in old.namelist():
                data = old.read(name)
                if name == "config.json":
                    data = data.replace(b'"keras_janus.', b'"keras_janus.gone.')
                new.writestr(name, data)
        got, expected = (
            keras.tree.flatten(x(images)) for x in (keras.saving.load_model(moved), model)
        )
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_pickle_of_0_3_0_opens():
    """A pickle names modules, here `vit.model` and two of `optimizers`. Never write it again."""
    stored = pickle.loads((V2.parent / "pickled-0.3.0.pkl").read_bytes())
    np.testing.assert_allclose(
        stored["model"](np.array(stored["images"])), stored["logits"], atol=1e-5
    )
    assert (type(stored["optimizer"]), stored["optimizer"].iterations.numpy()) == (kj.AccumAdam, 1)


def test_numpy_numbers_are_saved_as_plain_ones():
    def make(whole, real, shape):
        sizes = map(whole, (2, 1, 1, 4, 8, 2))
        recipe = {"mean": shape([0.25] * 3), "scale": real(0.5), "resize": whole(6)}
        return kj.ViT(shape([4, 4, 3]), *sizes, dropout_rate=real(0.5), preprocessing=recipe)

    configs = make(np.int64, np.float32, np.array).get_config(), make(int, float, list).get_config()
    assert json.dumps(configs[0]) == json.dumps(configs[1])
