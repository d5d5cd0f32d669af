"""Keras still has the private names that `optimizers/backend.py` relies on."""

import inspect
from unittest import mock

import keras
import pytest

from tests.optimizers.support import OVERWRITE, tensorflow_only

GONE = f"Keras {keras.__version__} has changed a private name: adapt optimizers/backend.py"


@pytest.fixture
def stock():
    optimizer = keras.optimizers.SGD(use_ema=True, ema_overwrite_frequency=1)
    weights = [keras.Variable(1.0), keras.Variable(2.0)]
    optimizer.build(weights)
    return optimizer, weights


@pytest.mark.parametrize("name", ["_trainable_variables", "_model_variables_moving_average"])
def test_lists_with_an_entry_for_each_weight(stock, name):
    optimizer, weights = stock
    assert len(getattr(optimizer, name, ())) == len(weights), f"{GONE} ({name})"


def test_a_schedule_is_kept_as_given():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert getattr(keras.optimizers.SGD(schedule), "_learning_rate", None) is schedule, GONE


@pytest.mark.parametrize("name", ["_check_variables_are_known", "_get_variable_index"])
def test_methods_that_we_call(stock, name):
    assert hasattr(stock[0], name), f"{GONE} ({name})"
    assert len(inspect.signature(getattr(stock[0], name)).parameters) == 1, f"{GONE} ({name})"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("_all_reduce_sum_gradients", marks=tensorflow_only),
        pytest.param(
            "_backend_maybe_overwrite_model_variables",
            # JAX's optimizer has an update of its own, which does not go through this one.
            marks=[tensorflow_only, pytest.mark.skipif(not OVERWRITE, reason="new in Keras 3.16")],
        ),
    ],
)
def test_methods_that_we_replace_are_still_called(stock, name):
    """If Keras stopped calling one, ours would be ignored without an error."""
    optimizer, weights = stock
    assert hasattr(optimizer, name), f"{GONE} ({name})"
    with mock.patch.object(optimizer, name, wraps=getattr(optimizer, name)) as method:
        optimizer.apply([keras.ops.ones(())] * 2, weights)
    assert [len(call.args) for call in method.call_args_list] == [1], f"{GONE} ({name})"
