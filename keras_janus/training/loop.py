"""The training loop, and what it trains: LoRA's variables in a ViT, the later layers in a CNN."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_janus.core.saved_work import Arrays, Run
from keras_janus.core.schedule import token_counts
from keras_janus.models.layers import Tensor
from keras_janus.models.parts import parts_of
from keras_janus.models.tracing import trace
from keras_janus.models.vit import ViT
from keras_janus.optimizers.accumulation import AccumAdam
from keras_janus.training.photos import Photos

logger = logging.getLogger("keras_janus")

# From the targets and the outputs of a micro-batch to one number.
Loss = Callable[[Tensor, Tensor], Tensor]

_BATCH = 16
_WARM_UP, _LEAST_WARM_UP_UPDATES = 0.08, 10
_MOST_BYTES = 1_190_000_000
_FEW_IMAGES = 2000

RANK = 16
_USUAL_SPREAD = 0.08  # ViT-B's kernels have it. Smaller ones get smaller steps.
_BYTES_A_CHANNEL = 170  # What a step keeps for each channel of each token in each block.
# The first layers see edges and colours. They hold this share of the values that an image makes,
# and so of a step's time, but few of the weights.
_FROZEN_SHARE = 0.7
_BYTES_A_VALUE = 4


class Trainable(NamedTuple):
    """`models` compute from `variables`, and a step keeps `image_bytes` for each image.

    `rate_scale` scales the learning rate. They run as at inference unless `training` is true.
    """

    models: Sequence[keras.Model]
    variables: list[keras.Variable]
    image_bytes: int
    rate_scale: float = 1.0
    training: bool = False


@contextmanager
def _calling(calls: Mapping[keras.Layer, Callable[..., Tensor]]) -> Iterator[None]:
    """Meanwhile, each of these layers runs that function in the place of its own `call`."""
    try:
        for layer, call in calls.items():
            vars(layer)["call"] = call
        yield
    finally:
        for layer in calls:
            del vars(layer)["call"]


@contextmanager
def lora(models: Sequence[ViT], *, features: bool = False) -> Iterator[Trainable]:
    """Trains ViTs that share their blocks and their head, through low-rank additions to kernels.

    The kernels stay frozen until the end, so a step skips their gradients, which are a third of its
    work, and the optimizer holds a few megabytes. Keras's own LoRA forms the summed kernel, and
    saves neither.

    Biases, norms, positions and a classifier are trained too. With `features`, the models meanwhile
    give what the classifier reads, and it stays as it is.
    """
    parts = parts_of(models[0])
    embeddings = list(dict.fromkeys(parts_of(model).embedding for model in models))
    body: list[keras.Layer] = [*embeddings, *parts.attentions, *parts.mlps]
    adapted = [layer.projection for layer in body]
    adapted += [layer.qkv for layer in parts.attentions] + [layer.expansion for layer in parts.mlps]
    adapters = {layer: _Adapter(layer) for layer in adapted}

    classifier = parts.head.classifier.weights if parts.head.num_classes else []
    variables = [weight for x in adapters.values() for weight in (x.down, x.up)]
    for layer in [*body, parts.head]:
        backbone = [weight for weight in layer.weights if id(weight) not in map(id, classifier)]
        variables += [weight for weight in backbone if weight.name not in ("kernel", "scale")]
    if not features:
        variables += classifier

    tokens = max(sum(token_counts(x.schedule, x.geometry)[:-1]) for x in models)
    image_bytes = _BYTES_A_CHANNEL * tokens * models[0].hidden_dim
    spread = float(np.median([ops.std(mlp.expansion.kernel) for mlp in parts.mlps]))
    with _calling(adapters), _calling({parts.head: parts.head.features} if features else {}):
        yield Trainable(models, variables, image_bytes, min(spread / _USUAL_SPREAD, 1), True)
    for layer, adapter in adapters.items():
        layer.kernel.assign_add(ops.matmul(adapter.down, adapter.up))


class _Adapter:
    """A dense layer's `x @ (kernel + down @ up) + bias`. The products may be in bfloat16."""

    def __init__(self, layer: layers.Dense) -> None:
        self._kernel, self._bias = ops.cast(layer.kernel, product_dtype()), layer.bias
        inputs, units = layer.kernel.shape
        noise = keras.initializers.RandomUniform(-(inputs**-0.5), inputs**-0.5, seed=units)
        self.down = keras.Variable(noise, (inputs, RANK), "float32")
        self.up = keras.Variable("zeros", (RANK, units), "float32")

    def __call__(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = ops.cast(ops.reshape(inputs, (-1, inputs.shape[-1])), self._kernel.dtype)
        down, up = (ops.cast(weight, x.dtype) for weight in (self.down, self.up))
        frozen, added = ops.matmul(x, self._kernel), ops.matmul(ops.matmul(x, down), up)
        outputs = ops.cast(frozen, "float32") + ops.cast(added, "float32") + self._bias
        return ops.reshape(outputs, (-1, inputs.shape[1], outputs.shape[-1]))


@functools.cache
def product_dtype() -> str:
    """bfloat16 where the processor multiplies it clearly faster, and otherwise float32."""

    def seconds(dtype: str) -> float:
        dense = [layers.Dense(768, dtype=dtype) for _ in range(2)]
        model = keras.Sequential([keras.Input((768,)), *dense])
        model.compile()
        times = []
        for _ in range(5):
            start = time.process_time()
            model.predict_on_batch(np.ones((1024, 768), np.float32))
            times.append(time.process_time() - start)
        return min(times)

    return "bfloat16" if seconds("bfloat16") < 0.85 * seconds("float32") else "float32"


@contextmanager
def later_layers(model: keras.Model) -> Iterator[Trainable]:
    """Trains the later layers of a network without tokens.

    Batch norms keep their statistics, which batches as small as a processor's would spoil.
    """
    calls = trace(model, np.zeros((1, *model.input_shape[1:]), np.float32))
    made = np.cumsum([call.output.size for call in calls])
    early = zip(calls, made <= _FROZEN_SHARE * made[-1], strict=True)
    frozen = {id(w) for call, is_early in early if is_early for w in call.layer.weights}
    folded: dict[keras.Layer, Callable[..., Tensor]] = {}
    for layer, norm in _foldable(model).items():
        folded |= {layer: functools.partial(_folded, layer, norm), norm: lambda x, *_, **__: x}
        if isinstance(layer, layers.DepthwiseConv2D):  # Its gradient would take 40% of a step.
            frozen |= {id(layer.kernel), id(norm.gamma)}
    weights = model.trainable_weights
    variables = [weight for weight in weights if id(weight) not in frozen] or weights
    with _calling(folded):
        yield Trainable([model], variables, _BYTES_A_VALUE * int(made[-1]))


def _foldable(model: keras.Model) -> dict[keras.Layer, layers.BatchNormalization]:
    """Each convolution whose output only a batch norm reads, and that norm."""
    found = {}
    for layer in model.layers:
        plain = type(layer) in (layers.Conv2D, layers.DepthwiseConv2D)
        if plain and _is_bare(layer) and len(layer._outbound_nodes) == 1:
            norm = layer._outbound_nodes[0].operation
            once = len(layer._inbound_nodes) == len(norm._inbound_nodes) == 1
            if once and type(norm) is layers.BatchNormalization and norm.axis in (-1, 3):
                found[layer] = norm
    return found


def _is_bare(layer: Any) -> bool:
    return layer.activation is keras.activations.linear and layer.data_format == "channels_last"


def _folded(layer: Any, norm: layers.BatchNormalization, x: Tensor) -> Tensor:
    """Scaling the kernel is far less work than scaling the output, forwards and backwards."""
    gain = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
    bias = ((layer.bias if layer.use_bias else 0) - norm.moving_mean) * gain
    options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    if isinstance(layer, layers.DepthwiseConv2D):
        kernel = layer.kernel * ops.reshape(gain, layer.kernel.shape[2:])
        x = ops.depthwise_conv(x, kernel, *options)
    else:
        x = ops.conv(x, layer.kernel * gain, *options)
    return tf.nn.bias_add(x, bias + (norm.beta if norm.center else 0))


class Trainer:
    """Trains `trainable` and any `extra` variables, by steps of `AccumAdam`.

    The rate rises to `peak`, and falls to 0 as the time runs out.
    """

    def __init__(
        self, trainable: Trainable, loss: Loss, peak: float, extra: Sequence[Tensor] = ()
    ) -> None:
        self._models, self._peak = trainable.models, peak * trainable.rate_scale
        self._variables = [*trainable.variables, *extra]
        fitting = max(_MOST_BYTES // trainable.image_bytes, 1)
        self._micro_batch = min(2 ** int(np.log2(fitting)), _BATCH)
        self._optimizer = optimizer = AccumAdam(
            peak, beta_2=0.99, global_clipnorm=1.0, grad_accum_steps=_BATCH // self._micro_batch
        )
        optimizer.build(self._variables)

        def gradients(model: keras.Model, inputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            sources = [variable.value for variable in self._variables]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                value = loss(targets, model(inputs, training=trainable.training))
            return value, tape.gradient(value, sources, unconnected_gradients="zero")

        # On a CPU, XLA takes a minute to compile a step that is then no faster than oneDNN's.
        on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._gradients = tf.function(gradients, autograph=False, jit_compile=on_gpu)
        self._apply = tf.function(optimizer.apply, autograph=False, jit_compile=on_gpu)

    @property
    def images(self) -> int:
        """How many images the updates so far have seen."""
        return _BATCH * int(self._optimizer.iterations.numpy())

    def train(
        self,
        run: Run,
        until: float,
        photos: Photos,
        numbers: np.ndarray,
        targets: Callable[[np.ndarray], Tensor],
        augmented_epochs: int | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Goes on from `run`'s state until its clock reads `until`. Several models take turns.

        Args:
            numbers: The views of `photos` to train on.
            targets: Gives the targets for places in `numbers`.
            augmented_epochs: If given, each epoch has new augmented crops of those photos, and
                training ends after so many at the latest.
        """
        self.restore(run.load("training"))
        most_epochs, augment = augmented_epochs or math.inf, _augmentation()
        models, batches = itertools.cycle(self._models), self._micro_batches(len(numbers))
        for share_of_time in run.steps("training", "Training", until, self.state):
            epochs = self.images / len(numbers)
            if epochs >= most_epochs:
                run.finish("training", self.state())
                break
            model, batch = next(models), next(batches)
            # Even views are crops that are not mirrored: a class may be a word, or an arrow.
            view = 2 * (int(epochs) + 1) if augmented_epochs else 0
            found, pixels = photos.read(numbers[batch] + view * len(photos))
            if len(found):
                pixels = augment(pixels) if augmented_epochs else pixels
                # As in a bundle, a smaller copy gets the model's 8-bit pixels, resized again.
                inputs = photos.preprocessing.normalize_at(pixels, model.input_shape[-3:-1])
                done = max(share_of_time, epochs / most_epochs)
                self._step(model, inputs, targets(batch[found]), done)
            after_step()
        logger.info("Trained on %d crops of %d images", self.images, len(photos))
        if self.images < min(len(photos), _FEW_IMAGES):
            logger.warning(
                "There was time to train on only %d of the %d images. More minutes bring more",
                self.images,
                len(photos),
            )

    def _step(self, model: keras.Model, inputs: np.ndarray, targets: Tensor, done: float) -> None:
        """Adds a micro-batch, once the share `done` of the training has passed."""
        # Tracing the first step may use up the time meant for warming up, so updates count too.
        rising = min(done / _WARM_UP, (self.images / _BATCH + 1) / _LEAST_WARM_UP_UPDATES)
        share = min(rising, (1 - done) / (1 - _WARM_UP))
        self._optimizer.learning_rate = self._peak * share
        value, gradients = self._gradients(model, inputs, targets)
        if np.isfinite(value):
            self._apply(gradients)

    def state(self, *, optimizer: bool = True) -> Arrays:
        variables = self._variables + (self._optimizer.variables if optimizer else [])
        return {f"variable_{i}": variable.numpy() for i, variable in enumerate(variables)}

    def restore(self, state: Arrays) -> None:
        for i, variable in enumerate(self._variables + self._optimizer.variables):
            if f"variable_{i}" in state:
                variable.assign(state[f"variable_{i}"])

    def _micro_batches(self, count: int) -> Iterator[np.ndarray]:
        """Goes on through `range(count)`, again and again, each time in another order."""
        epoch, start = divmod(self.images, count)
        orders = (np.random.default_rng(x).permutation(count) for x in itertools.count(epoch))
        places = itertools.islice(itertools.chain.from_iterable(orders), start, None)
        while True:
            yield np.fromiter(places, int, self._micro_batch)


def _augmentation() -> Callable[[np.ndarray], np.ndarray]:
    """Turns images a little, and changes their contrast and brightness."""
    common = {"dtype": "float32", "seed": 0}
    layers = keras.layers.Pipeline(
        [
            keras.layers.RandomRotation(0.05, **common),
            keras.layers.RandomContrast(0.3, **common),
            keras.layers.RandomBrightness(0.15, **common),
        ]
    )
    augment = tf.function(lambda pixels: layers(pixels, training=True), autograph=False)
    return lambda pixels: augment(pixels.astype(np.float32)).numpy()


def require_tensorflow(function: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"`{function}` trains on Keras's TensorFlow back end. "
            f"Received: KERAS_BACKEND={keras.backend.backend()}"
        )
