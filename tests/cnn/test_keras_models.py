import json
import zipfile
from types import SimpleNamespace

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit, softmax

import keras_janus as kj
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.classifier import Classifier, load_keras_file, save_classifier
from keras_janus.models.loading import load_network

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
RAW = PIXELS.astype(np.float32)


def chain(*parts, shape=(8, 8, 3), name=None):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *parts], name=name)


def body(**options):
    return [layers.Conv2D(4, 3, **options), layers.GlobalAveragePooling2D(**options)]


def scaled(*head):
    return chain(layers.Rescaling(1 / 255), *body(), *head)


def transfer():
    """As Keras's guide builds it: augmentation, arithmetic, and a frozen model inside."""
    base = chain(layers.Conv2D(4, 3, name="same"), layers.BatchNormalization())
    base.layers[1].moving_mean.assign(np.arange(4.0))
    base.trainable = False
    images = keras.Input((8, 8, 3))
    x = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.2)])(images)
    x = layers.GlobalAveragePooling2D(name="same")(base(x / 127.5 - 1, training=False))
    return keras.Model(images, keras.Sequential([layers.Dense(3), layers.Softmax()])(x))


def convolutional_head():
    return chain(
        layers.Normalization(mean=[100, 110, 120], variance=[3000] * 3),
        layers.Conv2D(4, 3),
        layers.GlobalAveragePooling2D(keepdims=True),
        layers.Conv2D(3, 1),
        layers.Flatten(),
        layers.Activation("softmax"),
    )


def adapted():
    normalization = layers.Normalization()
    normalization.adapt(RAW)
    return chain(normalization, *body(), layers.Dense(3, "softmax"))


def mixed():
    half = {"dtype": "mixed_float16"}
    return chain(layers.Rescaling(1 / 255), *body(**half), layers.Dense(3, "softmax", **half))


@keras.saving.register_keras_serializable("tests")
class Subclass(keras.Model):
    def __init__(self, last="softmax", **kwargs):
        super().__init__(**kwargs)
        self.last, self.parts = last, [*body(), layers.Dense(3, last)]

    def call(self, x):
        x = x / 255
        for part in self.parts:
            x = part(x)
        return x

    def get_config(self):
        return super().get_config() | {"last": self.last}


def subclass(last):
    model = Subclass(last)
    model(RAW)
    return model


def probabilities(x):
    return softmax(x, axis=-1)


# How to build it, what turns logits into its outputs, their kind, and whether it has features.
MODELS = {
    "logits": (lambda: scaled(layers.Dense(3)), np.asarray, "softmax", True),
    "softmax": (lambda: scaled(layers.Dense(3, "softmax")), probabilities, "softmax", True),
    "sigmoid": (lambda: scaled(layers.Dense(3, "sigmoid")), expit, "sigmoid", True),
    "one output": (lambda: scaled(layers.Dense(1, "sigmoid")), expit, "sigmoid", True),
    "pooled classes": (lambda: scaled(layers.Softmax()), probabilities, "softmax", False),
    "lambda": (
        lambda: chain(layers.Lambda(lambda x: x / 255), *body(), layers.Dense(3)),
        *(np.asarray, "softmax", True),
    ),
    "transfer": (transfer, probabilities, "softmax", True),
    "convolutional head": (convolutional_head, probabilities, "softmax", True),
    "adapted": (adapted, probabilities, "softmax", True),
    "mixed": (mixed, probabilities, "softmax", True),
    "softmax subclass": (lambda: subclass("softmax"), probabilities, "softmax", False),
    "sigmoid subclass": (lambda: subclass("sigmoid"), expit, "sigmoid", False),
}


def numpy(x):
    return keras.ops.convert_to_numpy(x)


def logits_of(classifier):
    return numpy(classifier.model(classifier.preprocessing.normalize(PIXELS)))


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_copy_gives_the_logits_of_the_model_and_leaves_it_alone(name, tmp_path):
    build, activation, kind, has_features = MODELS[name]
    model = build()
    before, config = numpy(model(RAW, training=False)), model.to_json()
    classifier = load_keras_file(save_classifier(load_network(model), tmp_path / "copy.keras"))
    logits = logits_of(classifier)
    np.testing.assert_allclose(activation(logits), before, atol=2e-3 if name == "mixed" else 1e-5)
    assert (classifier.output_kind, classifier.image_shape) == (kind, (8, 8, 3))
    assert {layer.compute_dtype for layer in classifier.model.layers} == {"float32"}
    assert (classifier.backbone is not None) == has_features
    if has_features:
        kernel, bias = classifier.head.get_weights()
        np.testing.assert_allclose(
            numpy(classifier.backbone(RAW)) @ kernel + bias, logits, atol=1e-5
        )
    for weight in load_network(model).model.weights:
        weight.assign(keras.ops.zeros_like(weight))
    assert model.to_json() == config
    np.testing.assert_array_equal(numpy(model(RAW, training=False)), before)


@pytest.mark.parametrize("mode", ["tf", "torch", "caffe"])
def test_a_named_recipe_is_that_of_keras_applications(mode):
    model = chain(*body(), layers.Dense(3))
    seen = keras.applications.imagenet_utils.preprocess_input(RAW.copy(), mode=mode)
    got = logits_of(load_network(model, preprocessing=mode))
    np.testing.assert_allclose(got, numpy(model(seen)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "recipe",
    [
        "unit:8x6",
        {"size": [8, 6], "mean": [0] * 3, "std": [1] * 3},
        Preprocessing((8, 6), mean=(0, 0, 0), std=(1, 1, 1)),
    ],
)
def test_a_recipe_gives_the_size_that_a_model_leaves_open(recipe):
    model = chain(*body(), layers.Dense(3), shape=(None, None, 3))
    classifier = load_network(model, preprocessing=recipe)
    assert classifier.preprocessing == Preprocessing((8, 6), mean=(0, 0, 0), std=(1, 1, 1))
    assert classifier.multiply_adds == 6 * 4 * (3 * 3 * 3 * 4) + 4 * 3


def test_a_stock_application_needs_no_recipe_or_size():
    classifier = load_network(keras.applications.MobileNetV3Small(weights=None))
    assert classifier.preprocessing == Preprocessing(
        (224, 224), None, "bilinear", 1, (0,) * 3, (1,) * 3
    )
    assert classifier.multiply_adds == pytest.approx(56e6, rel=0.02)  # The paper's figure.
    assert classifier.backbone.output_shape == (None, 1024)


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: chain(*body()), {}, "does not say how its pixels are scaled.*'torch'"),
        (lambda: chain(*body(), name="resnet50"), {}, "applications` takes 'caffe'"),
        (lambda: chain(*body()), {"preprocessing": {"scale": 1}}, "`mean` and `std`"),
        (lambda: chain(*body()), {"preprocessing": "imagenet"}, "preprocessing='imagenet'"),
        (lambda: chain(*body()), {"preprocessing": {"means": 0}}, r"\['means'\]"),
        (lambda: chain(*body()), {"preprocessing": "tf:16"}, r"size=\(16, 16\)"),
        (lambda: chain(*body(), shape=(None, None, 3)), {"preprocessing": "tf"}, "any size"),
        (lambda: chain(layers.Conv2D(4, 3)), {"preprocessing": "tf"}, "one number for each"),
        (lambda: chain(layers.Dense(3), shape=(5,)), {}, "one batch of images"),
        (lambda: keras.Sequential(body()), {}, "must be built"),
        (scaled, {"labels": ["a", "b"]}, "each of the 4 outputs"),
        (lambda: "missing.keras", {}, "Cannot load missing.keras"),
        (dict, {}, "Received: dict"),
    ],
)
def test_what_is_not_known_is_asked_for(build, options, cause):
    with pytest.raises(ValueError, match=cause):
        load_network(build(), **options)


@pytest.mark.parametrize("mode", ["tf", "torch", "caffe"])
def test_a_model_that_holds_preprocess_input_takes_raw_pixels(mode, tmp_path):
    images = keras.Input((8, 8, 3))
    seen = keras.applications.imagenet_utils.preprocess_input(images, mode=mode)
    model = keras.Model(images, chain(*body(), name="resnet50")(seen))
    classifier = load_keras_file(save_classifier(load_network(model), tmp_path / "copy.keras"))
    np.testing.assert_allclose(logits_of(classifier), numpy(model(RAW)), rtol=1e-4, atol=1e-4)
    with pytest.warns(UserWarning, match="does so again"):
        load_network(model, preprocessing=mode)


class Squashed(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.sigmoid = layers.Activation("sigmoid")

    def call(self, x):
        return self.sigmoid(x)


def manifest_of(*labels):
    return SimpleNamespace(labels=labels, num_outputs=len(labels), output_kind="softmax")


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1 finger\n2 fingers\n3 fingers", ["1 finger", "2 fingers", "3 fingers"]),
        ("0 1 finger\n1 2 fingers\n2 3 fingers", ["1 finger", "2 fingers", "3 fingers"]),
        ("1 bolt\n2 nut\n3 washer", ["bolt", "nut", "washer"]),
    ],
)
def test_the_bundles_classes_tell_a_count_from_a_line_number(tmp_path, text, labels):
    (path := tmp_path / "labels.txt").write_text(text)
    network = load_network(
        scaled(layers.Dense(3)), labels=path, manifest=manifest_of(*labels[::-1])
    )
    assert network.labels == labels


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [(["shut", "open"], ["shut", "open"]), (["shut"], ["open", "shut"]), (None, None)],
)
@pytest.mark.parametrize(
    "last", [lambda: [layers.Dense(1, "sigmoid")], lambda: [layers.Dense(1), Squashed()]]
)
def test_one_sigmoid_stands_for_two_classes(labels, wanted, last):
    model = scaled(*last())
    network = load_network(model, labels=labels, manifest=manifest_of("shut", "open"))
    p = numpy(model(RAW))
    assert (network.labels, network.output_kind) == (wanted, "softmax")
    np.testing.assert_allclose(probabilities(logits_of(network)), np.hstack([1 - p, p]), atol=1e-5)


def test_a_vits_one_logit_does_too():
    model = kj.ViT((8, 8, 3), 4, 1, 1, 8, num_classes=1)
    head = model.get_layer("head").classifier
    head.set_weights([np.random.default_rng(0).normal(size=x.shape) for x in head.get_weights()])
    network, images = load_network(model, labels=["no", "yes"]), RAW / 127.5 - 1
    p = expit(numpy(model(images)))
    np.testing.assert_allclose(
        probabilities(numpy(network(images))), np.hstack([1 - p, p]), atol=1e-5
    )


@pytest.mark.parametrize("keras_2", [False, True])
def test_an_h5_file_is_read(tmp_path, keras_2):
    model, path = (
        chain(chain(layers.DepthwiseConv2D(3), *body()), layers.Dense(3)),
        tmp_path / "old.h5",
    )
    model.save(path)
    with h5py.File(path, "a") as file:
        config = file.attrs["model_config"]
        with_groups = config.replace('"depth_multiplier"', '"groups": 1, "depth_multiplier"')
        assert json.loads(with_groups) != json.loads(config)
        file.attrs["model_config"] = with_groups if keras_2 else config
    classifier = load_network(path, preprocessing="raw")
    np.testing.assert_allclose(logits_of(classifier), numpy(model(RAW)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.tflite", "a TFLite file"),
        ("model.onnx", "an ONNX file"),
        ("saved/saved_model.pb", "a SavedModel"),
        ("model.weights.h5", "not only weights"),
    ],
)
def test_another_format_is_named_with_its_way_out(tmp_path, name, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"any")
    with pytest.raises(ValueError, match=cause) as refusal:
        load_network(tmp_path / name.partition("/")[0])
    assert ".keras" in str(refusal.value)


def test_a_layer_whose_config_loses_a_setting_is_not_saved(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Gain(layers.Layer):
        gain = 1.0

        def call(self, x):
            return self.gain * x

    model = scaled(Gain(), layers.Dense(3))
    model.layers[-2].gain = 3.0
    with pytest.raises(ValueError, match=r"must agree with it.*`get_config`"):
        save_classifier(load_network(model), tmp_path / "copy.keras")


def test_scaling_twice_is_warned_of():
    with pytest.warns(UserWarning, match="does so again"):
        load_network(scaled(), preprocessing="tf")


@pytest.mark.parametrize(
    "text",
    [
        "crane\nsea lion\ncrane\n",
        "\ufeff0 crane\r\n1 sea lion\r\n2 crane\r\n\r\n",
        "1. crane\n2. sea lion\n3. crane",
    ],
)
def test_a_keras_file_takes_its_labels_from_a_text_file(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    scaled(layers.Dense(3)).save(tmp_path / "own.keras")
    classifier = load_network(tmp_path / "own.keras", labels=str(tmp_path / "labels.txt"))
    again = load_network(save_classifier(classifier, tmp_path / "copy.keras"))
    assert (again.labels, again.name) == (["crane", "sea lion", "crane"], classifier.name)


def test_a_model_that_could_not_be_loaded_again_is_not_saved(tmp_path):
    class Own(layers.Layer):
        def call(self, x):
            return 2 * x

    classifier = load_network(scaled(Own(), layers.Dense(3)))
    with pytest.raises(ValueError, match="register_keras_serializable"):
        save_classifier(classifier, tmp_path / "copy.keras")
    assert not list(tmp_path.iterdir())


def test_a_file_of_a_later_format_asks_for_an_upgrade(tmp_path):
    scaled().save(tmp_path / "later.keras")
    with zipfile.ZipFile(tmp_path / "later.keras", "a") as archive:
        archive.writestr("keras_janus_classifier.json", '{"version": 2}')
    with pytest.raises(ValueError, match="upgrade"):
        load_keras_file(tmp_path / "later.keras")


def test_a_vit_stays_one_and_takes_labels_without_changing(tiny_model, tiny_expected):
    assert load_network(tiny_model) is tiny_model
    before, named = tiny_model.labels, load_network(tiny_model, labels=list("abcdefg"))
    assert isinstance(named, kj.ViT)
    assert (named.labels, tiny_model.labels) == (list("abcdefg"), before)
    np.testing.assert_allclose(named(tiny_expected["pixels"]), tiny_expected["logits"], atol=1e-4)


@pytest.mark.parametrize(("plain", "kind"), [(True, kj.ViT), (False, Classifier)])
def test_attention_runs_whole_unless_it_is_a_plain_vit(plain, kind):
    images = keras.Input((8, 8, 3))
    x = layers.Reshape((4, 8))(layers.Conv2D(8, 4, strides=4)(images))
    y = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 4)(y, y)
    if plain:
        x = x + layers.Dense(8)(layers.Dense(16, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(images, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    with pytest.raises(ValueError, match="does not say how"):
        load_network(model)
    network = load_network(model, preprocessing="unit")
    assert isinstance(network, kind)
    assert network.preprocessing.mean == (0, 0, 0)
