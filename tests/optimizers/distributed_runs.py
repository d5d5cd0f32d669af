"""Training under `tf.distribute`, which must be set up before TensorFlow starts.

`test_distribution.py` runs this as `python -m tests.optimizers.distributed_runs KIND FOLDER`.
Each run writes the state of each replica.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_janus as kj
from tests.optimizers.support import (
    LARGE,
    MICRO,
    OVERWRITE,
    accumulating,
    data,
    fit,
    is_window,
    network,
)

X, Y = data(3 * LARGE + 2 * MICRO)  # the last window is flushed
RUNS = {
    "clipped": (keras.optimizers.SGD, {"learning_rate": 0.2, "momentum": 0.9, "clipnorm": 0.2}),
    "averaged": (
        keras.optimizers.Nadam,
        {"learning_rate": 0.05, "weight_decay": 0.1, "use_ema": True, **OVERWRITE},
    ),
}


def build(strategy, run, scale_loss=False):
    base, options = RUNS[run]
    with strategy.scope():
        optimizer = accumulating(base, **options)
        if scale_loss:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model = network(optimizer)
        optimizer.build(model.trainable_variables)
    return model


def custom_loop(strategy, model):
    def step(x, y):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        with tf.GradientTape() as tape:
            errors = tf.reduce_mean(tf.square(model(x[replica]) - y[replica]), axis=-1)
            loss = tf.nn.compute_average_loss(errors, global_batch_size=MICRO)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    everywhere = tf.function(lambda x, y: strategy.run(step, (x, y)))
    for x, y in zip(X.reshape(-1, 2, MICRO // 2, 5), Y.reshape(-1, 2, MICRO // 2, 3), strict=True):
        everywhere(x, y)
    model.optimizer.flush()
    model.optimizer.finalize_variable_values(model.trainable_variables)


def write(strategy, model, stem, first_replica=0):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    variables = [*model.weights, *(v for v in optimizer.variables if not is_window(v))]
    copies = [strategy.experimental_local_results(variable.value) for variable in variables]
    for replica, values in enumerate(zip(*copies, strict=True), first_replica):
        np.savez(f"{stem}-{replica}.npz", *(value.numpy() for value in values))


def mirrored(folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for run in RUNS:
        model = build(strategy, run, scale_loss=run == "clipped")
        fit(model, X, Y, MICRO, callbacks=[kj.FlushAccumulation()])
        write(strategy, model, folder / f"mirrored-{run}")


def worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    for run in RUNS:
        model = build(strategy, run)
        custom_loop(strategy, model)
        write(strategy, model, folder / f"workers-{run}", strategy.cluster_resolver.task_id)


if __name__ == "__main__":
    {"mirrored": mirrored, "worker": worker}[sys.argv[1]](Path(sys.argv[2]))
