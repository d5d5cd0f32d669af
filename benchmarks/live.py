"""A real client and server on loopback, with the throttling proxy between them.

    python benchmarks/live.py outages BUNDLE --images eval.csv
    python benchmarks/live.py replay BUNDLE --images eval.csv --trace FILE

`outages` counts the late frames among 500 on a link that keeps failing, at a deadline of a third
of the unpruned model's time, by default. `replay` plays a trace live and in the simulator,
and compares their median latencies. Each takes a few minutes, on an idle machine. The simulator
takes the two sides to have their own cores, so give `replay` half of the machine's as `--threads`.
"""

import argparse
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.demo_stand_ins import ThrottlingProxy, slowed_client
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.clock import now_ms
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import list_images, load_samples
from keras_janus.edge.client import Client
from keras_janus.evaluation.comparison import Assumptions, Comparison
from keras_janus.evaluation.simulator import frame_times
from keras_janus.evaluation.trace import Trace, read_trace

FAILING = Trace([3000, 1000, 2000, 1500, 2000, 300], [50, 0, 50, 1, 50, 0], [8] * 6)


def connect(args, proxy, deadline):
    kind = (
        Client if args.edge_slowdown == 1 else partial(slowed_client, slowdown=args.edge_slowdown)
    )
    return kind(
        args.bundle.folder,
        proxy.url,
        deadline_ms=deadline,
        threads=args.threads,
        mean_cost=args.mean_cost,
    )


def play(client, paths, offsets_ms, first=0):
    start = now_ms()
    for index, offset in enumerate(offsets_ms, first):
        time.sleep(max(start + offset - now_ms(), 0) / 1e3)
        yield client.classify(paths[index % len(paths)])


def outages(args, comparison, paths, proxy):
    deadline = comparison.unpruned_edge_ms * args.share
    with connect(args, proxy, deadline) as client:
        proxy.play(FAILING)
        offsets = track(np.arange(args.frames) * max(deadline, 50), "Frames")
        results = list(play(client, paths, offsets))
    routes = Counter("fallback" if r.fallback else r.answered_by for r in results)
    late = sum(result.late for result in results)
    print(f"Deadline {deadline:.0f} ms: {late} of {len(results)} late. Answered by {dict(routes)}")
    costs = Counter(f"{(result.fallback or result.plan).cost:.2f}" for result in results)
    slowest = np.percentile([result.latency_ms for result in results], [50, 99, 100])
    print(f"Costs: {dict(costs)}. Median, 99th percentile and worst: {slowest.round(1)} ms")


def replay(args, comparison, paths, proxy):
    source, deadline, results = read_trace(args.trace), args.deadline_ms, []
    comparison.policies = [p for p in comparison.policies if p.name == "adaptive"]
    (simulated,) = comparison.replays([source], [deadline])
    for times in track(frame_times(source.trace, args.frames, deadline), "Episodes"):
        proxy.play(source.trace, times[0] - 300)
        with connect(args, proxy, deadline) as client:
            proxy.play(source.trace, times[0])
            results += play(client, paths, times - times[0], len(results))
    routes = {"All frames": (False, True), "By the cloud": (True,), "By the edge": (False,)}
    for name, wanted in routes.items():
        live = [r.latency_ms for r in results if (r.answered_by == "cloud") in wanted]
        predicted = [f.latency_ms for f in simulated.records if bool(f.answer.codec) in wanted]
        if live and predicted:
            actual, expected = np.median(live), np.median(predicted)
            print(
                f"{name}: live {len(live)} at a median of {actual:.0f} ms, simulated "
                f"{len(predicted)} at {expected:.0f} ms ({expected / actual - 1:+.1%})"
            )
    late = np.mean([result.late for result in results])
    print(f"Missed: live {late:.1%}, simulated {simulated.metrics['missed']:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["outages", "replay"])
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--deadline-ms", type=float, default=600, help="For `replay`.")
    parser.add_argument("--share", type=float, default=1 / 3, help="For `outages`: the deadline.")
    parser.add_argument("--mean-cost", type=float, help="For `outages`: run this cascade.")
    parser.add_argument("--edge-slowdown", type=float, default=1, help="By sleeping.")
    parser.add_argument("--frames", type=int, default=500)
    parser.add_argument("--threads", type=int, default=2, help="Of each side.")
    args = parser.parse_args()
    if args.what == "replay" and args.trace is None:
        parser.error("replay needs --trace")
    samples = load_samples(args.images, args.bundle.manifest, 400)
    paths = [entry.path for entry in list_images(args.images)][:400]
    assumptions = Assumptions(1, args.edge_slowdown, args.frames, latency_only=True)
    comparison = Comparison(args.bundle, samples, assumptions, args.threads)
    flags = "--engine", "litert", "--threads", str(args.threads)
    with (
        ServerProcess(args.bundle.folder, *flags) as server,
        ThrottlingProxy(server.port, FAILING) as proxy,
    ):
        {"outages": outages, "replay": replay}[args.what](args, comparison, paths, proxy)


if __name__ == "__main__":
    main()
