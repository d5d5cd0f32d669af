"""k micro-batches equal one large batch, with the optimizer driven directly."""

import doctest

import keras
import numpy as np
import pytest
from keras import ops
from keras.optimizers import SGD, Adam, AdamW

import keras_janus as kj
from tests.optimizers.support import (
    BUILT_IN,
    LARGE,
    MICRO,
    STEPS,
    Regression,
    accumulating,
    as_bytes,
    assert_close,
    assert_same_training,
    data,
    state,
    tensorflow_only,
)


class DirectWriter(keras.optimizers.Optimizer):
    """A user's optimizer that bypasses `self.assign` and keeps state of its own."""

    def build(self, variables):
        super().build(variables)
        self.traces = [self.add_variable_from_reference(v, "trace") for v in variables]
        self.calls = self.add_variable((), name="calls")

    def update_step(self, gradient, variable, learning_rate):
        trace = self.traces[self._get_variable_index(variable)]
        trace.assign(0.5 * trace + ops.tanh(gradient))
        self.calls.assign_add(1.0)
        variable.assign_sub(learning_rate * trace / ops.sqrt(self.calls))


def check_every_step(small, large, updates=4, steps=STEPS):
    """Check that state is untouched inside each window, and equals the oracle's after it."""
    small.optimizer.build(small.weights)
    for update in range(updates):
        x, y = data(MICRO * steps, seed=update)
        before = as_bytes(state(small))
        for start in range(0, len(x), MICRO):
            assert as_bytes(state(small)) == before
            small.train(x[start : start + MICRO], y[start : start + MICRO], MICRO)
        assert as_bytes(state(small)) != before
        assert_same_training(small, large.train(x, y, len(x)))


EVERYTHING = {
    "weight_decay": 0.1,
    "global_clipnorm": 1.0,
    "use_ema": True,
    "ema_momentum": 0.7,
    "ema_overwrite_frequency": 2,
}


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("base", [*BUILT_IN, DirectWriter], ids=lambda cls: cls.__name__)
def test_every_optimizer(base, options):
    options = {"learning_rate": 0.05, **options}
    check_every_step(Regression(accumulating(base, **options)), Regression(base(**options)))


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (SGD, {"clipnorm": 0.5}),
        (SGD, {"global_clipnorm": 0.5}),
        (SGD, {"clipvalue": 0.3}),
        (SGD, {"loss_scale_factor": 8.0}),
        (SGD, {"momentum": 0.9, "nesterov": True}),
        (Adam, {"amsgrad": True, "use_ema": True}),
        (Adam, {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value.__name__,
)
def test_options(base, options):
    check_every_step(Regression(accumulating(base, **options)), Regression(base(**options)))


@pytest.mark.parametrize("steps", [2, 5, 8])
def test_window_lengths(steps):
    check_every_step(Regression(accumulating(Adam, steps)), Regression(Adam()), 2, steps)


@pytest.mark.parametrize("by", ["var_names", "var_list"])
def test_weight_decay_exclusions(by):
    pair = Regression(accumulating(AdamW, weight_decay=5.0)), Regression(AdamW(weight_decay=5.0))
    for model in pair:
        excluded = "bias" if by == "var_names" else model.bias
        model.optimizer.exclude_from_weight_decay(**{by: [excluded]})
    check_every_step(*pair)


def test_constraint_is_applied_once_an_update():
    def shrink(weight):  # not idempotent, so an extra application would show
        return 0.9 * weight

    check_every_step(Regression(accumulating(Adam), shrink), Regression(Adam(), shrink))


@tensorflow_only
def test_float64_keeps_its_precision():
    small = Regression(accumulating(SGD, momentum=0.9), dtype="float64")
    large = Regression(SGD(momentum=0.9), dtype="float64")
    check_every_step(small, large)
    assert_same_training(small, large, 1e-12)


@pytest.mark.parametrize("base", BUILT_IN, ids=lambda cls: cls.__name__)
def test_one_step_is_the_base_optimizer(base):
    x, y = data(LARGE)
    ours = Regression(accumulating(base, 1, **EVERYTHING)).train(x, y, MICRO)
    stock = Regression(base(**EVERYTHING)).train(x, y, MICRO)
    assert as_bytes(state(ours)) == as_bytes(state(stock))
    assert len(ours.optimizer.variables) == len(stock.optimizer.variables)


def test_extra_state_is_one_copy_of_the_weights():
    def size(variables):
        return sum(variable.numpy().nbytes for variable in variables)

    weights = [keras.Variable(np.ones((100, 100), "f")), keras.Variable(np.ones(100, "f"))]
    ours, stock = kj.AccumAdam(), Adam()
    ours.build(weights)
    stock.build(weights)
    counter_and_flags = 8 + len(weights)
    assert 0 <= size(ours.variables) - size(stock.variables) - size(weights) <= counter_and_flags


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_gradients_that_come_and_go():
    """A weight is updated if any micro-batch reached it, and spared (decay too) if none did."""
    small = Regression(accumulating(AdamW, weight_decay=5.0))
    large = Regression(AdamW(weight_decay=5.0))
    rng = np.random.default_rng(0)
    for reached in ([1, 0, 0], [0, 0, 0], [0, 1, 1], [0, 0, 0], [1, 1, 1]):
        kernel = rng.normal(size=(STEPS, 5, 3)).astype("f")
        bias = (rng.normal(size=(STEPS, 3)) * np.c_[reached]).astype("f")
        for step in range(STEPS):
            grads = [kernel[step], bias[step] if reached[step] else None]
            small.optimizer.apply(grads, small.weights)
        grads = [kernel.mean(axis=0), bias.mean(axis=0) if any(reached) else None]
        large.optimizer.apply(grads, large.weights)
        assert_same_training(small, large)


def test_missing_gradient_still_warns():
    model = Regression(kj.AccumAdam())
    with pytest.warns(UserWarning, match="Gradients do not exist.*bias"):
        model.optimizer.apply([ops.ones((5, 3)), None], model.weights)


def test_non_finite_window_leaves_nothing_in_the_sums():
    weight = keras.Variable([0.0])
    optimizer = accumulating(SGD, 2, learning_rate=1.0, clipvalue=1.0)
    for gradient in (np.inf, 1.0, 0.25, 0.75):
        optimizer.apply([ops.convert_to_tensor([gradient])], [weight])
    assert_close([weight.numpy()], [[-1.5]])


def test_float8_statistics_take_the_maximum():
    scale = keras.Variable([1.0, 1.0])
    scale.overwrite_with_gradient = True
    optimizer = kj.AccumAdam()
    seen = []
    for gradient in ([2.0, 5.0], [3.0, 4.0], [0.5, 0.25], [0.25, 0.5]):
        optimizer.apply([ops.convert_to_tensor(gradient)], [scale])
        seen.append(scale.numpy().tolist())
    assert seen == [[1, 1], [3, 5], [3, 5], [0.5, 0.5]]


@pytest.mark.parametrize("name", ["AccumAdam", "AccumAdamW"])
def test_examples_of_the_generated_classes(name):
    """They are in no module's source, where the docs' tests would find them."""
    cls = getattr(kj, name)
    example = doctest.DocTestParser().get_doctest(
        cls.__doc__, {"keras": keras, name: cls}, name, None, 0
    )
    assert doctest.DocTestRunner().run(example) == (0, 3)
