"""Checks before an export, and of its result against Keras."""

import keras
import numpy as np

# A FlatBuffer addresses 2 GiB. TensorFlow's converter writes float32 before it can quantise.
MAX_BYTES = 2**31 - 2**24
# The error of an output's norm past which an export counts as broken, not merely rounded.
TOLERANCES = {None: 1e-3, "int8": 0.25}


def check_exportable(model: keras.Model, quantize: str | None) -> None:
    """Raises for what would otherwise fail minutes into a conversion."""
    if quantize not in TOLERANCES:
        raise ValueError(f"`quantize` must be None or 'int8'. Received: quantize={quantize!r}")
    size = 4 * model.count_params()
    if size > MAX_BYTES:
        raise ValueError(
            "A TFLite file holds at most 2 GiB, and quantising starts from a float32 one. "
            f"Received: {size / 2**30:.2f} GiB of float32 weights in {model.name!r}"
        )


def probe_images(shape: tuple[int, ...], count: int) -> np.ndarray:
    """Seeded inputs on which to compare an exported file with Keras."""
    return np.random.default_rng(0).uniform(-1, 1, (count, *shape)).astype(np.float32)


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The difference's norm as a share of `expected`'s; infinite where they cannot be compared."""
    if got.shape != expected.shape:
        return np.inf
    error = np.linalg.norm(got - expected) / (np.linalg.norm(expected) + 1e-6)
    return float(error) if np.isfinite(error) else np.inf


def require_agreement(error: float, quantize: str | None) -> None:
    if error > TOLERANCES[quantize]:
        raise ValueError(
            f"The {quantize or 'float32'} export disagrees with Keras, so it was not saved. "
            f"Its relative error is {error:.3g}, and the limit {TOLERANCES[quantize]}."
        )
