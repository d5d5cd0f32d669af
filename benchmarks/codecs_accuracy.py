"""Bytes and agreement of every codec at every candidate point.

    python benchmarks/codecs_accuracy.py BUNDLE --images eval.csv [--alpha 0.49]

Tokens are compared with the same plan uncompressed, and JPEGs with the unpruned model. Without
`--alpha` the plan is the ladder's rung nearest to cost 0.6. ViT-B takes about twenty minutes.
"""

import argparse
from pathlib import Path

from keras_janus.bundle.calibration import open_packets, read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.cli.common import print_table
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.plan import Plan
from keras_janus.core.progress import track
from keras_janus.core.schedule import engine_token_counts, relative_cost
from keras_janus.datasets.image_lists import load_samples
from keras_janus.measuring.measure import Bench, quality_of
from keras_janus.runtime.engine import EdgeEngine


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--alpha", type=float)
    parser.add_argument("--codecs", nargs="+", help="Only these codecs.")
    parser.add_argument("--fitted-point", type=int, default=5, help="Where to try fitted codecs.")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    manifest, accuracy = args.bundle.manifest, read_accuracy(args.bundle)
    geometry, packets = manifest.geometry, open_packets(args.bundle)
    bench = Bench(manifest, EdgeEngine(args.bundle.file("edge"), geometry, args.threads))
    samples = load_samples(args.images, manifest, 10_000)
    ladder = [rung.schedule for rung in accuracy.ladder]
    typical = min(ladder, key=lambda schedule: abs(relative_cost(schedule, geometry) - 0.6))
    pruned = resolve_schedule(geometry, args.alpha, None, typical)
    references, rows = {}, []
    for point in track(geometry.candidate_points()[:-1], "Points"):
        schedule = pruned if point else ladder[0]
        plans = [
            Plan(point, schedule, record.codec)
            for record in accuracy.codecs
            if record.point == point
            and (point == args.fitted_point or not record.codec.startswith("pca"))
            and (not args.codecs or record.codec in args.codecs)
        ]
        if not plans:
            continue
        if schedule not in references:
            references[schedule] = bench.logits(samples, schedule)
        tokens = engine_token_counts(schedule, geometry)[point] if point else 0
        measured = zip(plans, *bench.through_codecs(samples, packets, plans), strict=True)
        for plan, logits, size in measured:
            agreement = quality_of(logits, references[schedule]).agreement
            each = f"{size / tokens:.0f}" if tokens else "-"
            rows.append(
                [plan.codec, str(point), str(tokens), f"{size:,.0f}", each, f"{agreement:.2%}"]
            )
    print_table(["Codec", "Point", "Tokens", "Packet bytes", "Bytes a token", "Agreement"], rows)


if __name__ == "__main__":
    main()
