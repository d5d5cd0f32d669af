"""What a frame costs besides the model: decoding, planning and coding.

    python benchmarks/overheads.py BUNDLE

It takes half a minute, on an idle machine, and prints one line a figure.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.demo_views import sample_photo
from keras_janus.core.plan import Cut
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.frame import Computed, FrameMachine, Ready, State
from keras_janus.edge.options import Rules
from keras_janus.edge.planner import Planner
from keras_janus.edge.strategy import Strategy
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.profiles import edge_engine


def elapsed_ms(function, *args):
    start = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start) * 1e3


def median_ms(function, *args):
    return np.median([elapsed_ms(function, *args) for _ in range(100)])


def decisions(bundle, profile):
    calibration = read_calibration(bundle)
    edge, codecs = profile.slowed(8), [*profile.image_codecs, *profile.token_codecs]
    for policy in ("adaptive", "janus"):
        strategy = Strategy.of(calibration, Rules(policy), edge, profile, codecs)
        planner, plans = Planner(), len(strategy.local) + len(strategy.remote)
        planner.probed(0, Exchange(0, 20), Exchange(8192, 30))

        def decide(budget_ms, planner=planner, strategy=strategy):
            """All that the state machine decides before a frame is sent."""
            frame = FrameMachine(planner, strategy, budget_ms)
            frame.handle(0, Ready())
            if frame.state is State.CUTTING:
                frame.handle(1, Computed(20_000))

        slowest = max(median_ms(decide, budget) for budget in (30, 100, 300, 1000))
        print(f"Decision, {policy}, {plans} plans: {slowest:.3f} ms")


def coding(bundle, engine, pixels):
    manifest = bundle.manifest
    packets = Packets(manifest)
    cut = engine.run(manifest.model.frame(pixels), manifest.schedule, 1)
    for record in read_calibration(bundle).routes:
        if record.point <= 1:
            plan = Cut(record.point, manifest.schedule, record.codec)
            what = f"{len(cut.values)} tokens" if record.point else "the image"
            time_ms = median_ms(packets.write, plan, pixels, cut)
            print(f"Encoding {what} as {record.codec}: {time_ms:.2f} ms")


def large_jpeg(bundle, client):
    recipe, buffer = bundle.manifest.preprocessing, io.BytesIO()
    large = np.asarray(Image.open(sample_photo()).resize((3000, 4000), Image.Resampling.BICUBIC))
    grain = np.random.default_rng(0).normal(0, 3, (4000, 3000, 1))
    Image.fromarray((large + grain).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    data = buffer.getvalue()

    def plain():
        return Image.open(io.BytesIO(data)).resize(recipe.size[::-1], Image.Resampling.BILINEAR)

    times = [(elapsed_ms(recipe.pixels, data), elapsed_ms(plain)) for _ in range(15)]
    ours, pillow = np.median(times, axis=0)
    same = client.classify(data).index == client.classify(plain()).index
    print(
        f"12-megapixel JPEG of {len(data) / 1e6:.1f} MB: {ours:.0f} ms, {ours / pillow:.2f} of "
        f"plain Pillow's {pillow:.0f} ms; same top-1: {same}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    bundle = BundleFolder.open(parser.parse_args().bundle)
    client, pixels = kj.Client(bundle.folder), bundle.manifest.preprocessing.pixels(sample_photo())
    engine, profile = edge_engine(bundle)
    large_jpeg(bundle, client)
    decisions(bundle, profile)
    coding(bundle, engine, pixels)


if __name__ == "__main__":
    main()
