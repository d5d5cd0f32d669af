"""Tables and a plot from the results of `mec.py`.

    python benchmarks/mec_report.py [--results FILE] [--plot docs/images/mec.png]

Takes a second. Prints Markdown: geometric means for every mode measured, then the forward pass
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
FORWARD = (False, False, False)
STYLES = {
    "im2col": ("im2col (extract_patches)", "#b2182b", "s"),
    "gather": ("im2col (gather)", "#ef8a62", "D"),
    "mec": ("MECConv2D", "#2166ac", "o"),
    "limited": ("MECConv2D, 4 MiB limit", "#67a9cf", "v"),
    "native": ("native Conv2D", "#444444", "_"),
}


def read(path):
    """`results[measure, (backward, xla, unknown batch)][batch, layer][method]`."""
    results = defaultdict(dict)
    for row in map(json.loads, path.read_text().splitlines()):
        floor = RESOLUTION_BYTES if row["measure"] == "memory" else 0
        mode = (row["backward"], row["xla"], row["unknown_batch"])
        values = {method: max(value, floor) for method, value in row["values"].items()}
        results[row["measure"], mode][row["batch"], row["layer"]] = values
    return results


def mean_ratio(rows, top, bottom):
    """The geometric mean over all rows and, if there are several, over each batch size."""
    ratios = {key: v[top] / v[bottom] for key, v in rows.items() if top in v and bottom in v}
    if not ratios:
        return ""
    batches = sorted({batch for batch, _ in ratios})
    each = [geometric_mean(r for (b, _), r in ratios.items() if b == batch) for batch in batches]
    detail = f" ({', '.join(f'{mean:.2f}' for mean in each)})" if len(each) > 1 else ""
    return f"{geometric_mean(ratios.values()):.2f}{detail}"


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, cells)), "|")
    print()


def print_means(results):
    modes = sorted({mode for _, mode in results})
    names = [
        ("Forward + backward" if backward else "Forward") + ", XLA" * xla + ", any batch" * unknown
        for backward, xla, unknown in modes
    ]
    ratios = [
        *(("memory", peer, ours) for ours in ("mec", "limited") for peer in ("im2col", "gather")),
        *(("time", peer, "mec") for peer in ("im2col", "gather")),
        *(("time", ours, "native") for ours in ("mec", "limited", "paper")),
    ]
    rows = [
        [f"{measure}: {top} / {bottom}"]
        + [mean_ratio(results[measure, mode], top, bottom) for mode in modes]
        for measure, top, bottom in ratios
    ]
    print_table(["Ratio", *names], [row for row in rows if any(row[1:])])


def print_layers(results):
    times, memory = results["time", FORWARD], results["memory", FORWARD]
    timed, weighed = ["native", "im2col", "gather", "mec"], ["native", "im2col", "mec"]
    compiled = results["memory", (False, True, False)]

    def cell(rows, key, method, scale=1):
        value = rows.get(key, {}).get(method)
        return "" if value is None else f"{value / scale:.2f}"

    print_table(
        [
            "Layer",
            "Batch",
            *(f"{m} ms" for m in timed),
            *(f"{m} MiB" for m in weighed),
            "limited, XLA MiB",
        ],
        [
            [key[1], key[0], *(cell(times, key, method) for method in timed)]
            + [cell(memory, key, method, 2**20) for method in weighed]
            + [cell(compiled, key, "limited", 2**20)]
            for key in times
        ],
    )


def plot(results, path):
    panels = [
        ("Time / native, graph", results["time", FORWARD]),
        ("Scratch MiB, graph", results["memory", FORWARD]),
        ("Scratch MiB, XLA", results["memory", (False, True, False)]),
    ]
    batches = sorted({batch for _, rows in panels for batch, _ in rows})
    figure = Figure(figsize=(11, 8), layout="constrained")
    grid = figure.subplots(len(panels), len(batches), sharey="row", squeeze=False)
    for (label, rows), axes in zip(panels, grid, strict=True):
        for batch, axis in zip(batches, axes, strict=True):
            layers = {layer: values for (b, layer), values in rows.items() if b == batch}
            for method, (name, color, marker) in STYLES.items():
                points = {
                    layer: values[method] / (values["native"] if "Time" in label else 2**20)
                    for layer, values in layers.items()
                    if method in values
                }
                size = {"_": 14, "s": 8}.get(marker, 5)
                axis.plot([*points], [*points.values()], marker, color=color, ms=size, label=name)
            axis.set_yscale("log", base=2 if "Time" in label else 10)
            axis.yaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_minor_formatter(NullFormatter())
            axis.grid(alpha=0.25)
            axis.spines[["top", "right"]].set_visible(False)
        axes[0].set_ylabel(label)
    for batch, axis in zip(batches, grid[0], strict=True):
        axis.set_title(f"Forward pass, batch {batch} (lower is better)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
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
