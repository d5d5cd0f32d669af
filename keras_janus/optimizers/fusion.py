"""Compiling the optimizer's part of a step with XLA, inside a TensorFlow graph that is not.

The masked update runs on every micro-batch. Operation by operation it passes over the weights
some twenty times; XLA fuses those passes into a few.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_janus.optimizers import replicas

# A smaller model saves too little on a step to repay the seconds that compiling takes.
MIN_NUMBERS = 1 << 18


def fused(
    step: Callable[..., None], weights: Sequence[Any], parts: Sequence[Any]
) -> Callable[..., None]:
    """Return `step` compiled where that is safe and pays, and otherwise as it is.

    Args:
        step: A function that updates the weights.
        weights: The model's variables.
        parts: The classes and functions whose code the step runs. XLA can compile Keras's own,
            but a user's may hold any operation.
    """
    if keras.config.backend() != "tensorflow":
        return step
    import tensorflow as tf

    code = [*parts, *(weight.constraint for weight in weights if weight.constraint is not None)]
    if (
        tf.inside_function()
        and sum(math.prod(weight.shape) for weight in weights) >= MIN_NUMBERS
        and all(getattr(each, "__module__", "").startswith("keras.") for each in code)
        and replicas.current_strategy() is None
        and tf.test.is_built_with_xla()
        # With an accelerator, Keras compiles the whole step unless there is a reason not to.
        and {device.device_type for device in tf.config.get_visible_devices()} == {"CPU"}
    ):
        return tf.function(step, jit_compile=True, autograph=False)
    return step
