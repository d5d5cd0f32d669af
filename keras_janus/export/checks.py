"""Checks before an export, and the one comparison of every exported file with Keras."""

from collections.abc import Callable, Mapping

import keras
import numpy as np

from keras_janus.core.defaults import family_of
from keras_janus.core.schedule import Schedule, relative_cost
from keras_janus.models.tracing import relative_error, to_numpy
from keras_janus.models.variants import features_of, prune
from keras_janus.models.vit import ViT, architecture_of

# A FlatBuffer addresses 2 GiB. TensorFlow's converter writes float32 before it can quantise.
MAX_BYTES = 2**31 - 2**24
WEIGHT_BYTES = {None: 4, "float16": 2, "int8": 1}
# The relative error past which a file counts as broken, not merely rounded. With int8, real ViTs
# have up to 0.055 on LiteRT, and up to 0.12 on ONNX Runtime, whose weights have a bit less.
LIMITS = {None: 1e-3, "float16": 0.05, "int8": 0.12}
ONNX_INT8_LIMIT = 0.2
# For int8 where those figures do not hold: other networks, other merges, or too few outputs.
LOOSE_LIMIT = 0.25
_FEW_NUMBERS = 5
# The cosine that pruning must leave between a model's features and its own, on the probes. A
# supervised classifier degrades gently, so only its ruin is refused. Other models collapse:
# DINOv2-small has 0.82 at cost 0.55 and 0.63 at 0.4, where photos give 0.86 and 0.17.
_LEAST_COSINE, _LEAST_CLASSIFIER_COSINE = 0.8, 0.4
_PROBES, _DISCS = 6, 60

Outputs = Mapping[str, np.ndarray]
# From a batch of one probe to one output or several by name.
Run = Callable[[np.ndarray], Outputs | np.ndarray]


def check_exportable(model: keras.Model, quantize: str | None) -> None:
    """Raises for what would otherwise fail minutes into a conversion."""
    if quantize not in (None, "int8"):
        raise ValueError(f"`quantize` must be None or 'int8'. Received: quantize={quantize!r}")
    check_size(model, None)


def check_size(model: keras.Model, precision: str | None) -> None:
    if (size := WEIGHT_BYTES[precision] * model.count_params()) > MAX_BYTES:
        raise ValueError(
            "A TFLite file holds at most 2 GiB, and quantising may start from a float32 one. "
            f"Received: {size / 2**30:.2f} GiB in {precision or 'float32'} for {model.name!r}"
        )


def check_pruning(model: ViT, schedule: Schedule) -> None:
    """Raises if `schedule` removes so many tokens that `model` is no longer itself."""
    if schedule == model.schedule or not schedule.prunes:
        return
    cost, tokens = relative_cost(schedule, model.geometry), model.geometry.num_tokens
    images = model.preprocessing.normalize(probe_pixels(model.image_shape))
    features = features_of(model) if model.num_classes else model
    own, pruned = (to_numpy(x(images)) for x in (features, prune(features, schedule=schedule)))
    lengths = np.linalg.norm(own, axis=1) * np.linalg.norm(pruned, axis=1)
    cosine = np.mean((own * pruned).sum(axis=1) / (lengths + 1e-12))
    family = family_of(architecture_of(model))
    if fragile := cost <= max(family.lower_costs(tokens), default=0):  # As measured on photos.
        cosine = min(cosine, family.merging(cost, tokens).agreement)
    gentle = model.num_classes and not fragile
    if cosine < (least := _LEAST_CLASSIFIER_COSINE if gentle else _LEAST_COSINE):
        raise ValueError(
            f"Merging tokens must leave the model's features a cosine of at least {least} to its "
            "own. Prune less. Or `export` a bundle, which has lower resolutions, and give "
            "`tflite` that, with no --point or --alpha. "
            f"Received: cost={cost:.2f}, cosine={cosine:.2f}"
        )


def verify(
    run: Run,
    reference: Run,
    probes: np.ndarray,
    quantize: str | None,
    limit: float | None = None,
    apart: Callable[[], object] | None = None,
) -> None:
    """Raises unless a file, `run`, gives what Keras does, up to the rounding of its weights.

    `limit` replaces the usual one for `quantize`. `apart` is for a pruned file with rounded
    weights, which may choose other merges on every probe. If it is past the limit, that verifies
    its pruning and its rounding apart.
    """
    limit, errors = limit or LIMITS[quantize], []
    # Rounding can flip a near tie between two merges on one probe; a real fault spoils them all.
    for probe in probes[:, None]:
        got, wanted = (_comparable(x(probe), ordered=not quantize) for x in (run, reference))
        errors.append(max(relative_error(got.get(name), x) for name, x in wanted.items()))
        few = quantize == "int8" and sum(x.size for x in wanted.values()) < _FEW_NUMBERS
        limit = max(limit, LOOSE_LIMIT * few)
        if errors[-1] <= limit:
            return
    if apart is None or min(errors) == np.inf:
        raise ValueError(
            f"The {quantize or 'float32'} export disagrees with Keras, so it was not saved. Its "
            f"relative error must be at most {limit}. Received: error={min(errors):.3g}"
        )
    apart()


def _comparable(outputs: Outputs | np.ndarray, ordered: bool) -> Outputs:
    named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
    arrays = {name: to_numpy(x) for name, x in named.items()}
    if ordered or not {"tokens", "sizes"} <= arrays.keys():
        return arrays
    # Rounding changes which tokens merge, and with that their order, but hardly these sums.
    sizes = arrays["sizes"][0]
    sums = {"tokens": sizes @ arrays["tokens"][0], "sizes": sizes.sum()}
    if "positions" in arrays:  # Moved from around 0, where their sum would be.
        sums["positions"] = sizes @ (arrays["positions"][0] + 1)
    return sums


def probe_images(shape: tuple[int, ...], count: int = _PROBES) -> np.ndarray:
    """Seeded made-up pictures from -1 to 1. `shape` ends in height, width and channels.

    They have what photos have and noise lacks, so that tokens differ and merge as in a photo:
    flat and shaded areas of every size, sharp edges, and a little grain.
    """
    rng, frame = np.random.default_rng(0), (1, 1, *shape)[-3:]
    frames = count * int(np.prod(shape[:-3]))
    pictures = [_picture(rng, *frame) for _ in range(frames)]
    return np.array(pictures, np.float32).reshape(count, *shape)


def probe_pixels(shape: tuple[int, ...]) -> np.ndarray:
    """The same pictures, from 0 to 255."""
    return np.rint(127.5 * (probe_images(shape) + 1))


def _picture(rng: np.random.Generator, height: int, width: int, channels: int) -> np.ndarray:
    y, x = np.mgrid[:height, :width] / max(height, width)
    picture = np.zeros((height, width, channels))
    for radius in 1.5 / np.arange(1, _DISCS + 1) ** 0.9:  # The first covers the picture.
        down, across = y - rng.uniform(0, y.max()), x - rng.uniform(0, x.max())
        inside = np.hypot(down, across) < radius
        colour = rng.uniform(-0.6, 0.6) + rng.normal(0, 0.2, channels)
        shade = (rng.normal() * down + rng.normal() * across) * 0.2 / radius
        picture[inside] = colour + shade[inside, None]
    return (picture + rng.normal(0, 0.03, (height, width, 1))).clip(-1, 1)
