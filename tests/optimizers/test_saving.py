"""Saving, loading and resuming in the middle of a window."""

import abc
import copy
import json
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam

import keras_janus as kj
from keras_janus.optimizers import pickling
from tests.optimizers.support import (
    BUILT_IN,
    LARGE,
    MICRO,
    Regression,
    accumulating,
    as_bytes,
    assert_close,
    assert_same_training,
    data,
    fit,
    network,
    start_python,
    state,
    wait_for,
)

X, Y = data(2 * LARGE)
CUT = LARGE + MICRO  # one update done, one micro-batch waiting

FRESH_PROCESS = """
import json, pathlib, pickle, sys

folder = pathlib.Path(sys.argv[1])
cls, optimizer = pickle.loads((folder / "pickled").read_bytes())  # before any import of ours
import keras, numpy as np

optimizer.build([keras.Variable(np.zeros((2, 2), "f"))])
found = {"pickled": [cls.__name__, cls.__bases__[-1].__name__]}
assert type(optimizer) is cls
np.savez(folder / "pickled.npz", *(v.numpy() for v in optimizer.variables))
for path in folder.glob("*.keras"):
    model = keras.saving.load_model(path)
    kind = type(model.optimizer)
    found[path.stem] = [kind.__name__, kind.__bases__[-1].__name__]
    np.savez(path.with_suffix(".npz"), *(v.numpy() for v in model.optimizer.variables))
(folder / "found.json").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_fresh_process_reloads_every_base_named_or_not(tmp_path):
    classes, weights = {}, {}
    for base in BUILT_IN:
        for name in (None, "Patient"):
            cls = kj.extend_with_gradient_accumulation(base, name)
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
            model.compile(cls(learning_rate=0.1, grad_accum_steps=5), "mse")
            model.optimizer.build(model.trainable_variables)
            values = [np.full(v.shape, i, v.dtype) for i, v in enumerate(model.optimizer.variables)]
            model.optimizer.set_weights(values)
            key = f"{base.__name__}-{name}"
            model.save(tmp_path / f"{key}.keras")
            classes[key] = [name or f"Accum{base.__name__}", base.__name__]
            weights[key] = values
    (tmp_path / "pickled").write_bytes(pickle.dumps((cls, model.optimizer)))
    classes["pickled"], weights["pickled"] = classes[key], values
    wait_for(start_python("-c", FRESH_PROCESS, tmp_path))
    assert json.loads((tmp_path / "found.json").read_text()) == classes
    for key, expected in weights.items():
        with np.load(tmp_path / f"{key}.npz") as loaded:
            assert as_bytes(loaded.values()) == as_bytes(expected)


@pytest.fixture(scope="module")
def uninterrupted():
    return fit(network(Adam(0.05)), X, Y, LARGE)


def in_the_middle_of_a_window():
    optimizer = accumulating(Adam, learning_rate=0.05, flush_after_fit=False)
    return fit(network(optimizer), X[:CUT], Y[:CUT], MICRO)


def test_resume_from_keras_file(tmp_path, uninterrupted):
    model = in_the_middle_of_a_window()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.optimizer) is kj.AccumAdam
    assert_same_training(fit(loaded, X[CUT:], Y[CUT:], MICRO), uninterrupted)


def test_resume_from_format_version_1(uninterrupted):
    """The file is the model that the test above saves. Never write it again: add a new one."""
    loaded = keras.saving.load_model(Path(__file__).parent / "fixtures/window_v1.keras")
    assert_same_training(fit(loaded, X[CUT:], Y[CUT:], MICRO), uninterrupted)


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


@pytest.mark.parametrize("flush", [False, True])
def test_resume_from_backup(tmp_path, flush):
    def train(*extra):
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path), *extra]
        callbacks += [kj.FlushAccumulation()] if flush else []
        model = network(accumulating(Adam, learning_rate=0.05))
        return fit(model, X[:CUT], Y[:CUT], MICRO, epochs=3, callbacks=callbacks)

    with pytest.raises(InterruptedError):
        train(Crash())
    resumed = train()
    assert resumed.history.epoch == [1, 2]
    rows = np.tile(np.arange(CUT), 1 if flush else 3)
    large = fit(network(Adam(0.05)), X[rows], Y[rows], LARGE, epochs=3 if flush else 1)
    assert_same_training(resumed, large)


class Unregistered(SGD):
    pass


@keras.saving.register_keras_serializable("accumulation_tests")
class Registered(SGD):
    pass


def round_trip(optimizer, **custom_objects):
    config = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    return keras.optimizers.deserialize(config, custom_objects)


def test_own_base_is_found_if_registered_or_given():
    assert isinstance(round_trip(accumulating(Registered)), Registered)
    optimizer = accumulating(Unregistered)
    cls = type(optimizer)
    assert type(round_trip(optimizer, Unregistered=Unregistered)) is cls
    assert type(round_trip(optimizer, AccumUnregistered=cls)) is cls
    with pytest.raises(ValueError, match="Received: base='Unregistered'"):
        round_trip(optimizer)


def test_subclass_of_a_generated_class_stays_itself():
    assert type(round_trip(Tuned(), Tuned=Tuned)) is Tuned
    assert type(pickle.loads(pickle.dumps(Tuned()))) is Tuned


class Abstract(SGD, abc.ABC):
    pass


class Tuned(kj.AccumAdam):
    pass


@pytest.mark.parametrize("base", [Adam, keras.optimizers.Lion, Unregistered, Abstract])
@pytest.mark.parametrize("name", [None, "Patient"])
def test_classes_and_instances_pickle(base, name):
    cls = kj.extend_with_gradient_accumulation(base, name)
    optimizer = cls(learning_rate=0.5, grad_accum_steps=7)
    same_class, restored = pickle.loads(pickle.dumps((cls, optimizer)))
    assert same_class is cls is type(restored)
    assert restored.get_config() == optimizer.get_config()


def test_a_pickled_optimizer_resumes_in_the_middle_of_a_window(uninterrupted):
    first = in_the_middle_of_a_window()
    restored = pickle.loads(pickle.dumps(copy.deepcopy(first.optimizer)))
    assert restored.iterations.numpy() == 1
    second = network(restored)
    second.set_weights(first.get_weights())
    assert_same_training(fit(second, X[CUT:], Y[CUT:], MICRO), uninterrupted)


def test_a_pickled_optimizer_starts_afresh_on_other_variables():
    used = Regression(accumulating(Adam)).train(X, Y, MICRO).optimizer
    restored = pickle.loads(pickle.dumps(used))
    with pytest.warns(UserWarning, match="other shapes"):
        restored.build([keras.Variable([1.0])])
    assert restored.iterations.numpy() == 0


def test_config_round_trips():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = kj.AccumAdamW(schedule, grad_accum_steps=7, beta_1=0.5)
    config = optimizer.get_config()
    assert round_trip(optimizer).get_config() == config
    assert kj.AccumAdamW.from_config(config).get_config() == config
    wrapped = round_trip(keras.optimizers.LossScaleOptimizer(optimizer))
    assert wrapped.inner_optimizer.get_config() == config
    assert copy.deepcopy(optimizer).get_config() == config
    assert kj.AccumAdam(**kj.AccumAdam(grad_accum_steps=7).get_config()).grad_accum_steps == 7


def test_later_format_is_refused():
    config = kj.AccumAdam().get_config()
    config[pickling.KEY]["format_version"] = 2
    with pytest.raises(ValueError, match="Received: format_version=2"):
        kj.AccumAdam.from_config(config)


def test_window_saved_under_more_steps_closes_at_once():
    longer = Regression(accumulating(SGD, 8)).train(X[:LARGE], Y[:LARGE], MICRO)
    shorter = Regression(accumulating(SGD, 2))
    shorter.optimizer.build(shorter.weights)
    shorter.optimizer.set_weights([variable.numpy() for variable in longer.optimizer.variables])
    shorter.train(X[LARGE:CUT], Y[LARGE:CUT], MICRO)
    assert_close(state(shorter), state(Regression(SGD()).train(X[:CUT], Y[:CUT], CUT)))
