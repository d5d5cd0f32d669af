"""Gradient accumulation beside Keras's built-in option and the true large batch.

    python benchmarks/accumulation.py time      # about a minute
    python benchmarks/accumulation.py memory    # about a minute; Linux only; needs 4 GB free

The aims are a step within 1.1 times the built-in's at micro-batches of 16 and 2, one extra copy of
the weights as state, and at least 5 times less peak memory for 8 x 16 than for one batch of 128.
All three train the same ViT with AdamW, in a TensorFlow graph. Times are the process's CPU time
on one thread, which other programs disturb little.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import tensorflow as tf

import keras_janus as kj

STEPS = 8
OURS, BUILT_IN, LARGE = "keras_janus", "Keras built-in", "large batch"
OPTIMIZERS = {
    OURS: lambda: kj.AccumAdamW(grad_accum_steps=STEPS),
    BUILT_IN: lambda: keras.optimizers.AdamW(gradient_accumulation_steps=STEPS),
    LARGE: lambda: keras.optimizers.AdamW(),
}


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def small_vit(side: int) -> keras.Model:
    """Return the first third of a ViT-Tiny."""
    keras.utils.set_random_seed(0)
    return kj.ViT(
        image_shape=(side, side, 3),
        patch_size=16,
        num_layers=4,
        num_heads=3,
        hidden_dim=192,
        mlp_dim=768,
        num_classes=10,
    )


def trainer(model: keras.Model, method: str, side: int, jit: bool) -> Callable[[int], None]:
    """Return a function that makes one weight update from `STEPS` times the given micro-batch."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(OPTIMIZERS[method](), loss)
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=jit, autograph=False)
    batches = {}

    def update(micro_batch: int) -> None:
        size, calls = (micro_batch * STEPS, 1) if method == LARGE else (micro_batch, STEPS)
        if size not in batches:
            batches[size] = tf.random.normal((size, side, side, 3)), tf.range(size) % 10
        for _ in range(calls):
            step(batches[size])["loss"].numpy()

    return update


def compare_time(side: int, jit: bool, rounds: int, micro_batches: list[int]) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    updates = {method: trainer(small_vit(side), method, side, jit) for method in OPTIMIZERS}
    print("| Micro-batch | Method | CPU ms an update | Against the built-in (quartiles) |")
    print("|---|---|---|---|")
    for micro_batch in micro_batches:
        repeats = rounds if micro_batch > 2 else 3 * rounds
        seconds: dict[str, list[float]] = {method: [] for method in updates}
        for turn in range(repeats + 1):  # turn 0 traces and warms up
            progress(f"micro-batch {micro_batch}: round {turn} of {repeats}")
            for method in list(updates)[:: 1 if turn % 2 else -1]:
                start = time.process_time()
                updates[method](micro_batch)
                spent = time.process_time() - start
                if turn:
                    seconds[method].append(spent)
                else:
                    progress(f"{method}: the first update took {spent:.1f} s")
        for method, times in seconds.items():
            ratios = [a / b for a, b in zip(times, seconds[BUILT_IN], strict=True)]
            low, middle, high = statistics.quantiles(ratios, method="inclusive")
            print(
                f"| {micro_batch} | {method} | {1000 * statistics.median(times):.0f} "
                f"| {middle:.2f} ({low:.2f} to {high:.2f}) |"
            )


def process_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 / 1e6


def megabytes(variables: Sequence[keras.Variable]) -> float:
    return sum(variable.numpy().nbytes for variable in variables) / 1e6


def measure_memory(method: str, side: int, jit: bool) -> tuple[float, float]:
    """Return the peak resident MB above the idle model, and the state in copies of the weights."""
    model = small_vit(side)
    idle = process_megabytes("VmRSS")
    update = trainer(model, method, side, jit)
    for _ in range(2):
        update(16)
    peak = process_megabytes("VmHWM") - idle
    return peak, megabytes(model.optimizer.variables) / megabytes(model.trainable_variables)


def compare_memory(side: int, jit: bool) -> None:
    results = {}
    for method in OPTIMIZERS:
        progress(f"measuring {method} in a fresh process")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[method] = pool.submit(measure_memory, method, side, jit).result()
    large_peak, large_state = results[LARGE]
    print("| Method | Peak MB above the idle model | Times less | Extra copies of the weights |")
    print("|---|---|---|---|")
    for method, (peak, state) in results.items():
        print(f"| {method} | {peak:.0f} | {large_peak / peak:.1f} | {state - large_state:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--side", type=int, default=224, help="image side, a multiple of 16")
    parser.add_argument("--rounds", type=int, default=5, help="timed updates; thrice as many at 2")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[16, 2])
    parser.add_argument("--jit", action="store_true", help="compile the step with XLA")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error(f"--rounds must be at least 2. Received: rounds={arguments.rounds}")
    if arguments.what == "time":
        compare_time(arguments.side, arguments.jit, arguments.rounds, arguments.micro_batches)
    else:
        compare_memory(arguments.side, arguments.jit)


if __name__ == "__main__":
    main()
