"""Gradient accumulation beside Keras's own option and the true large batch, on one thread."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.measure import in_turns, peak_mb

STEPS, SIDE, TURNS = 8, 224, 4
METHODS = "keras_janus", "Keras's gradient_accumulation_steps", "One large batch"


def updates(_work):
    peaks = {}
    for method in METHODS:  # Before this process has TensorFlow, and each in a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[method] = pool.submit(peak_of_an_update, method).result()
    contenders = {method: trainer(method) for method in METHODS}
    laps = in_turns(contenders, [2] * (1 + TURNS), turn=1)  # The first turn traces.
    for method, each in laps.items():
        ratio = np.median(np.divide(each.ms, laps[METHODS[1]].ms)[1:])
        times = {"ms": np.median(each.ms[1:]), "ratio": ratio, "first_update_s": each.ms[0] / 1e3}
        yield "accumulation", {"method": method, **times, "peak_MB": peaks[method]}


def peak_of_an_update(method):
    update = trainer(method)
    return peak_mb(lambda: update(16))[0]


def trainer(method):
    """A function that updates a third of a ViT-Ti once, from `STEPS` times a micro-batch's size."""
    import keras
    import tensorflow as tf

    import keras_janus as kj

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    optimizers = (
        lambda: kj.AccumAdamW(grad_accum_steps=STEPS),
        lambda: keras.optimizers.AdamW(gradient_accumulation_steps=STEPS),
        keras.optimizers.AdamW,
    )
    model = kj.ViT((SIDE, SIDE, 3), 16, 4, 3, 192, num_classes=10)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizers[METHODS.index(method)](), loss)
    step = tf.function(model.train_step, autograph=False)

    def update(micro_batch):
        size, calls = (micro_batch * STEPS, 1) if method == METHODS[2] else (micro_batch, STEPS)
        batch = tf.ones((size, SIDE, SIDE, 3)), tf.range(size) % 10
        for _ in range(calls):
            step(batch)["loss"].numpy()

    return update
