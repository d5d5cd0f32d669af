"""Running under a `tf.distribute` strategy. Other back ends have one logical replica."""

from collections.abc import Callable
from typing import Any

import keras


def current_strategy() -> Any | None:
    """Return the strategy in whose scope we are, if any."""
    if keras.config.backend() != "tensorflow":
        return None
    import tensorflow as tf

    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def run_on_each_replica(strategy: Any | None, function: Callable[[], None]) -> None:
    """Call `function` once a replica, whether or not the caller is inside `strategy.run`."""
    if strategy is None:
        function()
        return
    import tensorflow as tf

    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        function()
    else:
        strategy.run(function)
