"""The evaluation on 5G and LTE traces. Every figure is simulated.

    python benchmarks/traces.py DATA --bundle CALIBRATED_VIT_B_BUNDLE

DATA holds `traces/` and `imagenet-val/eval.csv`. It prints Markdown tables: ViT-B in six scenarios
at three deadlines, then the latency of ViT-L/384 and of a video ViT-L, with random weights, against
the paper's baselines. The first run also exports those two. The planner's constants were chosen on
the even-numbered runs of each trace, so the odd ones are reported.
The profile of this machine is scaled to the unpruned edge and cloud times in `MACHINES`, so other
machines give much the same tables. Allow an hour.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np

import keras_janus as kj
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.files import write_atomically
from keras_janus.datasets.samples import Sample, load_samples
from keras_janus.evaluation.comparison import Assumptions, Comparison
from keras_janus.evaluation.reports import comparison_page
from keras_janus.evaluation.trace import Trace, TraceFile, read_trace
from keras_janus.runtime.profiles import edge_engine

BUILD = Path("build")
SCENARIOS = {
    f"{motion} {network.upper()}": f"traces/throughput/{motion}/{network}/{file}.list"
    for motion, file in [("static", "toward_p1"), ("walking", "toward"), ("driving", "throughput")]
    for network in ("5g", "lte")
}
LARGE = {"num_layers": 24, "num_heads": 16, "hidden_dim": 1024}
VIDEO = {
    "tubelet_size": 2,
    "class_token": False,
    "pooling": "mean",
    "proportional_attention": False,
}
SHAPES = {
    "large": {**LARGE, "image_shape": (384, 384, 3), "num_classes": 1000},
    "video": {**LARGE, **VIDEO, "image_shape": (16, 224, 224, 3), "num_classes": 400},
}
# The unpruned model's milliseconds on the edge and in the cloud.
MACHINES = {"base": (250, 10), "large": (650, 32), "video": (1500, 75)}
BASELINES = ("device-only", "cloud-only", "mixed")
OURS = ("janus", "adaptive", "unsure", "cascade")
COSTS = ("image_share", "cut_share", "edge_share", "bytes_per_frame", "server_ms_per_frame")


def print_markdown(headings, rows):
    for row in [headings, ["---"] * len(headings), *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def assuming(bundle, edge_ms, cloud_ms, threads):
    """The cloud's speed-up and the edge's slowdown that give the unpruned model these times."""
    manifest = bundle.manifest
    profile = edge_engine(bundle, threads=threads)[1]
    here_ms = profile.cumulative_ms(manifest.schedule, manifest.geometry)[-1]
    return here_ms / cloud_ms, edge_ms / here_ms


def run(name, comparison, traces, deadlines):
    """The metrics of each policy, by scenario and deadline."""
    fastest, slowest = comparison.fastest_edge_ms, comparison.unpruned_edge_ms
    print(f"{name}: edge plans take {fastest:.0f} to {slowest:.0f} ms\n")
    replays = comparison.replays(traces, deadlines)
    write_atomically(BUILD / f"traces-{name}.html", comparison_page(name, comparison, replays))
    (BUILD / f"traces-{name}.json").write_text(json.dumps([replay.metrics for replay in replays]))
    cells = itertools.groupby(replays, lambda r: (r.source.name, f"{r.deadline_ms:g}"))
    return {key: {r.policy.name: r.metrics for r in cell} for key, cell in cells}


def base_table(args, traces):
    bundle = BundleFolder.open(args.bundle)
    samples = load_samples(args.data / "imagenet-val/eval.csv", bundle.manifest, args.max_images)
    speeds = assuming(bundle, *MACHINES["base"], args.threads)
    assumptions = Assumptions(*speeds, 800, mean_cost=args.mean_cost)
    comparison = Comparison(bundle, samples, assumptions, args.threads)
    cells, rows, leads = run("base", comparison, traces, args.deadlines), [], {}
    for key, cell in cells.items():
        best = max(m["correct_on_time"] for name, m in cell.items() if name not in OURS)
        leads[key] = 100 * (cell["adaptive"]["correct_on_time"] - best)
        scores = [metrics["correct_on_time"] for metrics in cell.values()]
        marked = [f"**{100 * s:.1f}**" if s == max(scores) else f"{100 * s:.1f}" for s in scores]
        rows.append([*key, *marked, f"{100 * cell['adaptive']['missed']:.1f}"])
    print_markdown(
        ["Scenario", "ms", *(p.name for p in comparison.policies), "adaptive missed"], rows
    )
    least, *_, most = sorted(leads, key=leads.get)
    print(
        f"Lead of adaptive over the best baseline: median {np.median([*leads.values()]):.1f}"
        f" points, largest {leads[most]:.1f} {most}, least {leads[least]:.1f} {least}\n"
    )
    rows = []
    for policy in comparison.policies:
        *shares, size, ms = (
            np.mean([c[policy.name][key] for c in cells.values()]) for key in COSTS
        )
        rows.append([policy.name, *(f"{x:.0%}" for x in shares), f"{size / 1e3:.1f}", f"{ms:.1f}"])
    print_markdown(["Policy", "Image", "Cut", "Edge", "kB a frame", "Server ms a frame"], rows)


def random_bundle(name):
    if not (BUILD / name / "manifest.json").exists():
        kj.export_bundle(kj.ViT(**SHAPES[name]), BUILD / name)
    return BundleFolder.open(BUILD / name)


def latency_table(args, traces, name, deadline):
    bundle = random_bundle(name)
    shape, recipe = bundle.manifest.image_shape, bundle.manifest.preprocessing
    photos = sorted((args.data / "imagenet-val/eval").iterdir())[:20]
    # Frames are coded one by one, so a still repeated is as large as a real clip.
    samples = [
        Sample(
            p.name, DecodedImage(np.broadcast_to(recipe.pixels(p), shape).copy(), bundle.manifest)
        )
        for p in photos
    ]
    speeds = assuming(bundle, *MACHINES[name], args.threads)
    comparison = Comparison(bundle, samples, Assumptions(*speeds, 400, True), args.threads)
    rows = []
    for (scenario, _), cell in run(name, comparison, traces, [deadline]).items():
        ours, row = cell["adaptive"], [scenario]
        row += [f"{m['throughput_fps']:.2f} / {100 * m['missed']:.1f}" for m in cell.values()]
        gains = [ours["throughput_fps"] / cell[b]["throughput_fps"] for b in BASELINES]
        rows.append([*row, f"{min(gains):.2f} to {max(gains):.2f}"])
    print(f"Frames a second / % missed, at {deadline} ms\n")
    print_markdown(
        ["Scenario", *(p.name for p in comparison.policies), "adaptive over baselines"], rows
    )


def half_of(path, name, parity):
    source = read_trace(path)
    whole, kept = source.trace, source.run_numbers % 2 == (parity == "odd")
    trace = Trace(whole.spans_ms[kept], whole.mbps[kept], whole.rtts_ms[kept])
    return TraceFile(name, trace, f"The {parity}-numbered runs of: {source.understood}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--deadlines", type=float, nargs="+", default=[60, 130, 200])
    parser.add_argument("--mean-cost", type=float, help="Also compare this cascade.")
    parser.add_argument("--only", choices=["base", *SHAPES])
    parser.add_argument("--max-images", type=int, default=400)
    parser.add_argument("--runs", choices=["odd", "even"], default="odd")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    traces = [half_of(args.data / file, name, args.runs) for name, file in SCENARIOS.items()]
    if args.only in (None, "base"):
        base_table(args, traces)
    for name, deadline in [("large", 300), ("video", 600)]:
        if args.only in (None, name):
            latency_table(args, traces, name, deadline)


if __name__ == "__main__":
    main()
