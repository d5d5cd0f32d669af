"""Bytes and agreement of every codec at every candidate point.

    python benchmarks/codecs_accuracy.py BUNDLE --images eval.csv [--alpha 0.49]

Tokens are compared with the same plan uncompressed, and images with the unpruned model. Without
`--alpha` the plan is the level nearest to cost 0.6. ViT-B takes about fifteen minutes.
"""

import argparse
from pathlib import Path

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.common import print_table
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.schedule import engine_token_counts
from keras_janus.datasets.samples import load_samples
from keras_janus.evaluation.calibrate import image_plans, token_plans
from keras_janus.evaluation.evaluator import Evaluator
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.registry import open_engine
from keras_janus.teaching.learning import read_heads


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--max-images", type=int, default=10_000)
    parser.add_argument("--alpha", type=float)
    parser.add_argument("--codecs", nargs="+", help="Only these codecs.")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    manifest = args.bundle.manifest
    engine = open_engine(args.bundle, threads=args.threads, only=[None])
    evaluator = Evaluator(manifest, WorkerPool(engine), read_heads(args.bundle))
    samples = load_samples(args.images, manifest, args.max_images)
    levels = [level for level in read_calibration(args.bundle).levels if not level.network.name]
    typical = min(levels, key=lambda level: abs(level.cost - 0.6)).schedule
    pruned = resolve_schedule(manifest.geometry, args.alpha, None, typical)
    plans = image_plans(evaluator) + token_plans(evaluator, pruned)
    plans = [plan for plan in plans if not args.codecs or plan.codec in args.codecs]
    rows = []
    for plan, scores in evaluator.scores(samples, plans).items():
        agreement, size = scores.agreement.mean(), scores.size.mean()
        tokens = engine_token_counts(pruned, manifest.geometry)[plan.point] if plan.point else 0
        each = f"{size / tokens:.0f}" if tokens else "-"
        rows.append([plan.codec, plan.point, tokens, f"{size:,.0f}", each, f"{agreement:.2%}"])
    print_table(["Codec", "Point", "Tokens", "Packet bytes", "Bytes a token", "Agreement"], rows)


if __name__ == "__main__":
    main()
