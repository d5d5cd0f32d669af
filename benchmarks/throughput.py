"""The server's throughput at 16 clients, beside the best that its engine does with no server.

    python benchmarks/throughput.py BUNDLE --engine litert
    python benchmarks/throughput.py BUNDLE --engine keras --frames 48 --rounds 2

For ViT-B each takes about four minutes on two cores. The target is the server, with its default
workers (2 on keras, else 1), at 90% or more of the bare engine. The bare engine gets decoded
frames, and is tried at several batch sizes and worker counts; its best two then take turns with the
server. The clients send JPEG packets over loopback, from this process, on the same cores. Every
answer is checked against the bare engine's.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import DEFAULT_IMAGE_CODEC, Cut
from keras_janus.core.threads import resolve_threads
from keras_janus.edge.connection import Cancellation, Connections
from keras_janus.edge.remote import Remote
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.profiler import sample_pixels
from keras_janus.runtime.registry import open_engine

CLIENTS = 16
TARGET = 0.9
TIMEOUT_MS = 120_000


def rate(calls: Sequence[Callable[[], object]], frames_a_call: int, frames: int) -> float:
    """Frames a second, with each of `calls` repeated on a thread of its own."""
    repeats = max(frames // (len(calls) * frames_a_call), 1)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: [call() for _ in range(repeats)], calls))
    return repeats * len(calls) * frames_a_call / (time.perf_counter() - started)


def bare_setups(bundle: BundleFolder, kind: str) -> dict[str, tuple[list[Engine], int]]:
    """The ways to drive the engine: its workers, and the frames that each takes at once."""
    cores = resolve_threads(None)
    if kind == "keras":
        from keras_janus.cloud.keras_stages import keras_engine

        engine = keras_engine(bundle)
        ways = [(1, 1), (1, 8), (1, 16), (2, 4), (2, 8)]
        return {f"{n} x batch {batch}": ([engine] * n, batch) for n, batch in ways}
    load = functools.partial(open_engine, bundle, kind, only=[None])
    counts = [n for n in (1, 2, 4, 8) if n <= cores]
    return {
        f"{n} x {cores // n} threads": ([load(cores // n) for _ in range(n)], 1) for n in counts
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--engine", choices=["litert", "onnx", "keras"], default="litert")
    parser.add_argument("--workers", nargs="+", default=["1", "2"], help="a server for each")
    parser.add_argument("--frames", type=int, default=64, help="in each timing")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    bundle = BundleFolder.open(args.bundle)
    manifest, packets = bundle.manifest, Packets(bundle.manifest)
    pixels, plan = (
        sample_pixels(manifest.image_shape),
        Cut(0, manifest.schedule, DEFAULT_IMAGE_CODEC),
    )
    packet = packets.write(plan, pixels, Activations(0, pixels))
    frame = packets.read(packet)[1]

    setups, trials = {}, {}
    for name, (engines, batch) in bare_setups(bundle, args.engine).items():
        for engine in set(engines):  # This also warms them.
            expected = engine.finish([frame], plan.schedule)[0].values
        calls = [functools.partial(e.finish, [frame] * batch, plan.schedule) for e in engines]
        setups[name] = functools.partial(rate, calls, batch)
        trials[name] = setups[name](args.frames // 3)
        print(f"bare, {name}: {trials[name]:.1f} frames/s", file=sys.stderr, flush=True)
    finalists = sorted(trials, key=trials.__getitem__)[-2:]

    def ask(remote: Remote) -> None:
        logits = remote.infer(packet, TIMEOUT_MS, Cancellation())[0]
        if np.abs(logits - expected).max() > 1e-3:
            raise RuntimeError("The server's logits differ from the bare engine's")

    contenders = {f"bare, {name}": setups[name] for name in finalists}
    with contextlib.ExitStack() as stack:
        for workers in args.workers:
            flags = "--engine", args.engine, "--workers", workers
            server = stack.enter_context(ServerProcess(args.bundle, *flags))
            remotes = [
                Remote(Connections(server.url, None, None), manifest) for _ in range(CLIENTS)
            ]
            for remote in remotes:
                remote.probe(0, Cancellation())
            asks = [functools.partial(ask, remote) for remote in remotes]
            contenders[f"server, --workers {workers}"] = functools.partial(rate, asks, 1)
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(args.rounds):
            for name, measure in contenders.items():
                rates[name].append(measure(args.frames))
                note = f"round {turn + 1}/{args.rounds}, {name}: {rates[name][-1]:.1f} frames/s"
                print(note, file=sys.stderr, flush=True)

    best = max((rates[f"bare, {name}"] for name in finalists), key=statistics.median)
    print(f"{args.engine}, {CLIENTS} clients; medians; the target is {TARGET:.0%}")
    for name, each in rates.items():
        shares = [ours / bare for ours, bare in zip(each, best, strict=True)]
        spread = f"({min(shares):.0%} to {max(shares):.0%})"
        print(
            f"{name:24} {statistics.median(each):7.1f} frames/s "
            f"{statistics.median(shares):5.0%} {spread}"
        )


if __name__ == "__main__":
    main()
