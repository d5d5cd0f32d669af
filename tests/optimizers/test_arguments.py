"""The factory's classes, and what they refuse."""

import json

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam

import keras_janus as kj
from tests.optimizers.support import Regression


def test_classes_are_named_subclasses_made_once():
    named = kj.extend_with_gradient_accumulation(SGD, name="Patient")
    assert named.__name__ == "Patient"
    assert issubclass(named, SGD)
    assert issubclass(kj.AccumAdamW, keras.optimizers.AdamW)
    assert kj.extend_with_gradient_accumulation(Adam) is kj.AccumAdam
    assert kj.extend_with_gradient_accumulation(Adam, name="AccumAdam") is kj.AccumAdam


def test_positional_arguments_reach_the_base():
    optimizer = kj.AccumAdam(0.5, 0.25)
    assert (optimizer.learning_rate.numpy(), optimizer.beta_1) == (0.5, 0.25)
    assert optimizer.grad_accum_steps == 2


def test_numpy_scalars_are_numbers():
    numbers = {"grad_accum_steps": 4, "beta_1": 0.25, "ema_overwrite_frequency": 3}
    scalars = {k: (np.int64 if type(v) is int else np.float32)(v) for k, v in numbers.items()}
    config = kj.AccumAdam(np.float32(0.5), use_ema=True, **scalars).get_config()
    assert json.loads(json.dumps(config)).items() >= {"learning_rate": 0.5, **numbers}.items()


@pytest.mark.parametrize("steps", [0, -1, 2.5, 2.0, True, "2", None])
def test_bad_steps(steps):
    with pytest.raises(ValueError, match=r"integer of at least 1\. Received: grad_accum_steps="):
        kj.AccumAdam(grad_accum_steps=steps)


def test_both_kinds_of_accumulation():
    with pytest.raises(ValueError, match="Received: gradient_accumulation_steps=4"):
        kj.AccumAdam(grad_accum_steps=2, gradient_accumulation_steps=4)


@pytest.mark.parametrize("base", [Adam(), "adam", keras.layers.Dense])
def test_base_that_is_no_optimizer_class(base):
    with pytest.raises(TypeError, match="must be an optimizer class"):
        kj.extend_with_gradient_accumulation(base)


@pytest.mark.parametrize(
    ("base", "name", "message"),
    [
        (keras.optimizers.LossScaleOptimizer, None, "must not be a wrapper"),
        (keras.optimizers.MultiOptimizer, None, "must not be a wrapper"),
        (kj.AccumAdam, None, "must not accumulate already"),
        (Adam, "two words", "valid class name"),
        (Adam, 8, "valid class name"),
    ],
)
def test_bad_base_or_name(base, name, message):
    with pytest.raises(ValueError, match=message):
        kj.extend_with_gradient_accumulation(base, name)


def test_bad_gradients_leave_the_window_alone():
    model = Regression(kj.AccumAdam())
    optimizer, ones = model.optimizer, keras.ops.ones(3)
    with pytest.raises(ValueError, match="must already be built"):
        optimizer.apply([ones])
    optimizer.build(model.weights)
    before = [variable.numpy().tobytes() for variable in optimizer.variables]
    with pytest.raises(ValueError, match="No gradients provided"):
        optimizer.apply([None, None], model.weights)
    with pytest.raises(ValueError, match="one gradient, or `None`, for each variable"):
        optimizer.apply([ones], model.weights)
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply([ones], [keras.Variable(ones)])
    with pytest.raises(ValueError, match=r"shape of its variable\. Received: .*\(3,\)"):
        optimizer.apply([ones, ones], model.weights)
    assert [variable.numpy().tobytes() for variable in optimizer.variables] == before


def test_bad_moment_to_flush():
    with pytest.raises(ValueError, match="Received: when='batch'"):
        kj.FlushAccumulation(when="batch")
