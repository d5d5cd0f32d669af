"""Time and scratch memory of MECConv2D, beside im2col + GEMM and the native Conv2D.

    python benchmarks/mec.py time   [--backward] [--xla]
    python benchmarks/mec.py memory [--backward] [--xla]
    python benchmarks/mec_report.py

Each run takes one to three minutes and 3 GB (im2col on cv4 needs 142 MiB for each
image), and adds its rows to the results file. `--layers`, `--batches` and `--methods` run a
part. Times are the process's CPU time on one thread, which other programs disturb little.
`memory` needs Linux and glibc.
"""

import argparse
import ctypes
import json
import os
import re
import statistics
import time
from pathlib import Path

RESULTS = Path("build/mec_results.jsonl")
M_MMAP_THRESHOLD = -3


def median_milliseconds(functions, seconds):
    """Runs the functions in turn, for at least three rounds and about `seconds` in all."""
    samples = {method: [] for method in functions}
    deadline, rounds = time.process_time() + seconds, 0
    while rounds < 3 or time.process_time() < deadline:
        for method, function in functions.items():
            start = time.process_time()
            function()
            samples[method].append((time.process_time() - start) * 1e3)
        rounds += 1
    return {method: statistics.median(times) for method, times in samples.items()}


def peak_bytes(function, *arguments):
    """How far a call takes the process's resident memory above what it held, and its result."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    result = function(*arguments)
    return _status_bytes("VmHWM") - before, result


def scratch_bytes(function):
    """The peak of a call, less the tensors that it returns."""
    peak, results = peak_bytes(function)
    return max(peak - sum(r.shape.num_elements() * r.dtype.size for r in results), 0)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def return_freed_memory_at_once():
    """Turns off the pools of TensorFlow and malloc, which would hide a peak. Call before import."""
    os.environ["TF_ONEDNN_USE_SYSTEM_ALLOCATOR"] = "1"
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)


def use_one_thread():
    """Call before importing TensorFlow. Threads that wait for work would add to the CPU time."""
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["time", "memory"])
    parser.add_argument("--backward", action="store_true", help="forward and backward pass")
    parser.add_argument("--xla", action="store_true", help="compile every method with XLA")
    parser.add_argument("--layers", nargs="+", default=[f"cv{n}" for n in range(1, 13)])
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 1])
    parser.add_argument("--methods", nargs="+", help="as in mec_methods.py")
    parser.add_argument("--seconds", type=float, default=0.4, help="timing effort for each row")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()

    if options.measure == "memory":
        return_freed_memory_at_once()
    use_one_thread()
    from mec_methods import LAYERS, METHODS, prepare

    methods = options.methods or ["native", "im2col", "mec", "any_batch", "limited"]
    if unknown := {*options.layers} - {*LAYERS} | {*methods} - {*METHODS}:
        parser.error(f"Choose from {[*LAYERS]} and {[*METHODS]}. Received: {sorted(unknown)}")
    mode = ("Forward + backward" if options.backward else "Forward") + ", XLA" * options.xla
    unit, scale = ("ms", 1) if options.measure == "time" else ("MiB", 2**20)
    print(f"{unit:>5} batch", *(f"{method:>9}" for method in methods))
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for batch in options.batches:
        for layer in options.layers:
            functions = prepare(layer, batch, methods, backward=options.backward, xla=options.xla)
            if options.measure == "time":
                values = median_milliseconds(functions, options.seconds)
            else:
                # Small readings jitter with the kernel's page counts, and are cheap to repeat.
                repeats = range(5 if batch == 1 else 1)
                values = {
                    method: statistics.median(scratch_bytes(function) for _ in repeats)
                    for method, function in functions.items()
                }
            cells = (f"{value / scale:9.2f}" for value in values.values())
            print(f"{layer:>5} {batch:5}", *cells, flush=True)
            row = {"measure": options.measure, "mode": mode, "layer": layer, "batch": batch}
            with options.results.open("a") as file:
                print(json.dumps({**row, "values": values}), file=file)


if __name__ == "__main__":
    main()
