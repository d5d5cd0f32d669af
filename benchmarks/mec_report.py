"""Tables from the results of `mec.py` and `mec_tflite.py`.

    python benchmarks/mec_report.py [--results FILE]

Takes a second. Prints Markdown: geometric means for every run, then the forward pass's memory
layer by layer. Where a row was measured twice, the later one counts.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from mec import RESULTS

# Resident memory is not resolved more finely, and a smaller reading would inflate a ratio.
RESOLUTION_BYTES = 256 << 10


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
            pairs = [(method, "native") for method in ["product", "im2col", *ours]] + [
                ("limited", "im2col")
            ]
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
    graph, tflite = results["memory"]["Forward", 8], results["arena"]["TFLite, builtin", 1]
    for title, layers in [("Graph, MiB", graph), ("TFLite arena, MiB", tflite)]:
        methods = list(next(iter(layers.values()), ()))
        rows = [[layer, *(f"{size:.2f}" for size in v.values())] for layer, v in layers.items()]
        print_table([title, *methods], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    if not options.results.is_file():
        parser.error(f"Run benchmarks/mec.py first. Received: results={options.results}")
    results = read(options.results)
    print_means(results)
    print_layers(results)


if __name__ == "__main__":
    main()
