"""Tables and a plot from the results of `mec.py` and `mec_tflite.py`.

    python benchmarks/mec_report.py [--results FILE] [--plot docs/images/mec.png]

Takes a second. Prints Markdown: geometric means for every run, then the forward pass's memory
layer by layer. Where a row was measured twice, the later one counts.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from mec import RESULTS

# Resident memory is not resolved more finely, and a smaller reading would inflate a ratio.
RESOLUTION_BYTES = 256 << 10
GRAPH, TFLITE = ("Forward", 8), ("TFLite, builtin", 1)
PANELS = {"TensorFlow graph, batch 8": GRAPH, "TFLite without XNNPACK, batch 1": TFLITE}
STYLES = {
    "native": ("native convolution", "#444444", "_"),
    "im2col": ("im2col", "#d6604d", "s"),
    "mec": ("MECConv2D", "#2166ac", "o"),
    "limited": ("MECConv2D, 4 MiB limit", "#1b9e77", "v"),
}


def read(path):
    """`results[measure][mode, batch][layer][method]`, with memory in MiB."""
    results = defaultdict(lambda: defaultdict(dict))
    for row in map(json.loads, path.read_text().splitlines()):
        values = row["values"]
        if row["measure"] != "time":
            values = {name: max(size, RESOLUTION_BYTES) / 2**20 for name, size in values.items()}
        results[row["measure"]][row["mode"], row["batch"]][row["layer"]] = values
    return results


def mean_ratio(layers, top, bottom):
    ratios = [v[top] / v[bottom] for v in layers.values() if top in v and bottom in v]
    return f"{geometric_mean(ratios):.2f}" if ratios else ""


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, cells)), "|")
    print()


def print_means(results):
    ours = ["mec", "any_batch", "limited"]
    for measure, runs in results.items():
        if measure == "time":
            pairs = [(method, "native") for method in ["im2col", *ours]] + [("limited", "im2col")]
        else:
            pairs = [("im2col", method) for method in ours] + [("native", "limited")]
        print_table(
            [measure, "Batch", *(f"{top} / {bottom}" for top, bottom in pairs)],
            [
                [*run, *(mean_ratio(layers, *pair) for pair in pairs)]
                for run, layers in runs.items()
            ],
        )


def print_layers(results):
    for title, (layers, _) in panels(results).items():
        rows = [[layer, *(f"{v[m]:.2f}" for m in STYLES)] for layer, v in layers.items()]
        print_table([f"MiB: {title}", *STYLES], rows)


def panels(results):
    """The scratch memory and the times of the two runs that are shown layer by layer."""
    memory = results["memory"] | results["arena"]
    return {title: (memory.get(run, {}), results["time"][run]) for title, run in PANELS.items()}


def plot(results, path):
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    grid = figure.subplots(2, len(PANELS))
    for (title, (memory, times)), axes in zip(panels(results).items(), grid.T, strict=True):
        ratios = {layer: {m: v[m] / v["native"] for m in v} for layer, v in times.items()}
        for axis, layers, base in zip(axes, (memory, ratios), (10, 2), strict=True):
            for method, (name, color, marker) in STYLES.items():
                values = [each[method] for each in layers.values()]
                size = {"_": 18, "s": 9}.get(marker, 6)
                axis.plot([*layers], values, marker, color=color, ms=size, label=name)
            axis.set_yscale("log", base=base)
            axis.yaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_minor_formatter(NullFormatter())
            axis.grid(alpha=0.25)
            axis.spines[["top", "right"]].set_visible(False)
        axes[0].set_title(f"{title} (lower is better)")
    grid[0, 0].set_ylabel("Scratch memory, MiB")
    grid[1, 0].set_ylabel("CPU time / native")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, help="where to write the plot")
    options = parser.parse_args()
    if not options.results.is_file():
        parser.error(f"Run benchmarks/mec.py first. Received: results={options.results}")
    results = read(options.results)
    print_means(results)
    print_layers(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
