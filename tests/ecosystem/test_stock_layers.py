import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_janus as kj
from tests.ecosystem.support import RNG, assert_close, shaken

IMAGES = RNG.uniform(-1, 1, (2, 8, 12, 3)).astype("float32")
WIDTH = 8


class Cut(layers.Layer):
    def call(self, images):
        patches = ops.image.extract_patches(images, 4)
        return ops.reshape(patches, (-1, patches.shape[1] * patches.shape[2], patches.shape[3]))


class Placed(layers.Layer):
    def build(self, shape):
        self.dense, self.table = layers.Dense(WIDTH), layers.Embedding(shape[1], WIDTH)

    def call(self, patches):
        return self.dense(patches) + self.table(ops.arange(patches.shape[1])[None])


class ClassToken(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight((1, 1, WIDTH))
        self.table = self.add_weight((1, shape[1] + 1, WIDTH))

    def call(self, x):
        return ops.concatenate([ops.zeros_like(x[:, :1]) + self.token, x], axis=1) + self.table


class Encoder(layers.Layer):
    """A block as one layer, whose parts are not made in the order of their use."""

    def build(self, _):
        self.mlp = keras.Sequential([layers.Dense(12), layers.ReLU(), layers.Dense(WIDTH)])
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.attention = layers.MultiHeadAttention(2, WIDTH // 2, use_bias=False)

    def call(self, x):
        normed = self.norms[1](x)
        x += self.attention(query=normed, value=normed)
        return x + self.mlp(self.norms[0](x))


def block(x, activation="gelu", extra=lambda x: x, **call):
    normed = layers.LayerNormalization(epsilon=1e-6)(x)
    attended = layers.MultiHeadAttention(3, WIDTH, dropout=0.1)(normed, normed, **call)
    x = branch = layers.Add()([extra(attended), x])
    branch = layers.LayerNormalization(epsilon=1e-6)(branch)
    for units in (16, WIDTH):
        branch = layers.Dropout(0.1)(layers.Dense(units, activation)(branch))
    return layers.Add()([branch, x])


def chain(*steps):
    x = images = keras.Input(IMAGES.shape[1:])
    for step in steps:
        x = step(x)
    return shaken(keras.Model(images, x))


def trunk():
    return [Cut(), Placed(), block]


def test_the_form_of_the_keras_io_example():
    photos = RNG.integers(256, size=IMAGES.shape, dtype="uint8")
    scaling = layers.Normalization(mean=[120, 110, 100], variance=[3000, 3500, 4000])
    augmentation = keras.Sequential([scaling, layers.Resizing(20, 16), layers.RandomZoom(0.2)])
    head = [layers.Flatten(), layers.Dense(12, "gelu"), layers.Dense(6, "gelu"), layers.Dense(5)]
    model = chain(augmentation, *trunk(), block, layers.LayerNormalization(), *head)
    vit = kj.ViT.from_keras(model)
    expected = model(photos, training=False)
    copy = kj.ViT.from_config(vit.get_config())
    copy.set_weights(vit.get_weights())
    edge, cloud = kj.split(copy, 1)
    assert_close(cloud(edge(vit.preprocess(photos))), expected)
    assert "call" not in vars(scaling)
    with pytest.raises(ValueError, match="none can be pruned"):
        kj.prune(vit, cost=0.5)


FORMS = {
    "mean": lambda: [*trunk(), layers.GlobalAveragePooling1D(), layers.Dense(5)],
    "first_patch": lambda: [*trunk(), layers.LayerNormalization(), lambda x: x[:, 0]],
    "token": lambda: [
        *(layers.Conv2D(WIDTH, 4, 4), layers.Reshape((-1, WIDTH)), ClassToken()),
        *(Encoder(), Encoder(), lambda x: x[:, 0], layers.LayerNormalization(), layers.Dense(5)),
    ],
}


@pytest.mark.parametrize("pooling", FORMS)
def test_other_usual_forms_convert_and_prune(pooling):
    model = chain(*FORMS[pooling]())
    vit = kj.ViT.from_keras(model)
    assert vit.pooling == pooling
    assert_close(vit(IMAGES), model(IMAGES))
    assert kj.prune(vit, schedule=kj.Schedule([1] * vit.num_layers)).schedule.prunes


@pytest.mark.filterwarnings("error:.*scaled")
def test_unknown_scaling_stops_only_what_starts_from_a_photo(tmp_path):
    model = chain(*FORMS["mean"]())
    kj.prune(model, alpha=0).save(tmp_path / "pruned.keras")
    pruned = keras.saving.load_model(tmp_path / "pruned.keras")
    edge, cloud = kj.split(pruned, 1)
    assert_close(cloud(edge(IMAGES)), model(IMAGES))
    assert edge(IMAGES * 255)["tokens"].shape == (2, 6, WIDTH)

    photos, out = RNG.integers(256, size=IMAGES.shape, dtype="uint8"), tmp_path / "out"
    resized_only = kj.ViT.from_keras(model, preprocessing={"interpolation": "bicubic"})
    for refused in (
        lambda: kj.export_bundle(model, out),
        lambda: kj.export_bundle(pruned, out),
        lambda: kj.export_tflite(edge, out, portable=True),
        lambda: edge.preprocess(photos),
        lambda: resized_only.preprocess(photos),
    ):
        with pytest.raises(ValueError, match=r"pixels are scaled, so give `preprocessing`"):
            refused()
    assert not out.exists()

    for source in (model, pruned):
        vit = kj.ViT.from_keras(source, preprocessing={"mean": [0] * 3, "std": [1] * 3})
        assert_close(vit(vit.preprocess(photos)), model(photos / np.float32(255)))


@pytest.mark.filterwarnings("ignore:.*ends in")
@pytest.mark.parametrize(
    ("activation", "loss", "kind"),
    [
        ("sigmoid", None, "sigmoid"),
        ("softmax", "mse", "softmax"),
        (None, keras.losses.BinaryCrossentropy(from_logits=True), "sigmoid"),
        (None, "mse", "embedding"),
    ],
)
def test_the_last_activation_or_the_loss_gives_the_kind(activation, loss, kind):
    model = chain(*trunk(), layers.GlobalAveragePooling1D(), layers.Dense(3, activation))
    model.compile(loss=loss)
    vit = kj.ViT.from_keras(model)
    assert vit.output_kind == kind
    assert_close(keras.activations.get(activation)(vit(IMAGES)), model(IMAGES))


def post_norm(x):
    return layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, name="odd")(x, x))


REFUSED = {
    r"odd \(MultiHeadAttention": lambda: [Cut(), Placed(), post_norm],
    r"odd \(Conv2D": lambda: [
        layers.Conv2D(WIDTH, 6, 2, name="odd"),
        layers.Reshape((-1, WIDTH)),
        block,
    ],
    r"'odd \(Conv1D": lambda: [
        *trunk(),
        lambda x: block(x, extra=layers.Conv1D(WIDTH, 1, name="odd")),
        block,
    ],
    r"odd \(Resizing": lambda: [layers.Resizing(16, 16, "nearest", name="odd"), *trunk()],
    r"\(Dense\)": lambda: [Cut(), Placed(), lambda x: block(x, "tanh"), block],
    r"\(MultiHeadAttention": lambda: [*trunk(), lambda x: block(x, use_causal_mask=True)],
    r"odd \(Dense": lambda: [Cut(), layers.Dense(4, name="odd")],
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_obstacle_is_named(message):
    with pytest.raises(ValueError, match=f"Received: .*{message}"):
        kj.split(chain(*REFUSED[message](), layers.GlobalAveragePooling1D(), layers.Dense(5)), 1)


def test_an_unknown_pooling_is_named():
    with pytest.raises(ValueError, match=r"layers='odd \(GlobalMaxPooling1D"):
        kj.split(chain(*trunk(), layers.GlobalMaxPooling1D(name="odd"), layers.Dense(5)), 1)
