"""A frame that the small network answers, by its source."""

import io

import numpy as np
from PIL import Image

import keras_janus as kj
from benchmarks import bare
from benchmarks.measure import in_turns
from benchmarks.own_classes import reported

PHOTOS, REPEATS, REGION = 8, 10, (0.1, 0.1, 0.9, 0.9)
GRAIN = np.random.default_rng(0).normal(0, 4, (1080, 1920, 1)).round().astype(np.int16)


def sure_frames(work):
    bundle, photos = work.own("coffee"), reported(work, "coffee")[:PHOTOS]
    frames = [sources(photo) for photo in photos] * REPEATS
    for threads in (1, 2):
        run = bare.small_network(bundle, threads)
        with kj.Client(bundle, threads=threads) as client:
            for name in frames[0]:
                region = REGION if "region" in name else None
                contenders = {
                    "ours": lambda x, client=client, part=region: client.classify(x, region=part),
                    "bare": lambda x, run=run: run(decoded(x)),
                }
                laps = in_turns(contenders, [frame[name] for frame in frames], turn=PHOTOS)
                sure = ["second_pass" not in x.stages_ms for x in laps["ours"].results]
                ms, bare_ms = (np.median(np.array(x.ms)[sure]) for x in laps.values())
                row = {"source": name, "threads": threads, "ms": ms, "bare_ms": bare_ms}
                yield "frames", row | {"ratio": ms / bare_ms}


def sources(photo):
    """Large frames are the photo enlarged, with a camera's grain."""

    def array(width, height):
        enlarged = np.asarray(Image.open(photo).convert("RGB").resize((width, height)))
        return (enlarged + GRAIN[:height, :width]).clip(0, 255).astype(np.uint8)

    large = array(1920, 1080)
    Image.fromarray(large).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return {
        "the photo's file": photo,
        "array, 256 pixels": array(256, 256),
        "array, 1080p": large,
        "array, 1080p, region": large,
        "JPEG, 1080p": jpeg.getvalue(),
    }


def decoded(source):
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
