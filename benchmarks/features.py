"""Each feature through the command, through Python and as its yardstick, in new processes."""

import itertools
import shlex
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.measure import command, python
from benchmarks.workspace import SMALL_COST, VIT_B, VIT_TI

ENOUGH_SECONDS, MOST_TURNS = 8, 3
DINO = "facebook/dinov2-small"


def photos(work, count):
    """In two classes. They are the last of the unlabelled photos, on which nothing was tuned."""
    chosen = work.photos("unlabelled")[-count:]
    sources = {f"{'ab'[n % 2]}/{photo.name}": photo for n, photo in enumerate(chosen)}
    return work.copies(f"photos-{count}", sources)


def video(work, frames):
    def make(path):
        import av

        with av.open(work.data / "videos/bottle.mp4") as source, av.open(path, "w") as cut:
            stream = cut.add_stream_from_template(source.streams.video[0])
            for packet in itertools.islice(source.demux(video=0), frames):
                packet.stream = stream
                cut.mux(packet)

    return work.made(f"video-{frames}.mp4", make)


def bundle(work, name):
    return {"ViT-Ti": work.vit_ti, "ViT-B": work.vit_b}[name]()


def device_copy(work, name):
    source = bundle(work, name)
    return work.made(f"device-{name}", lambda x: command("export", source, "--device-out", x))


def coffee(work):
    return work.own("coffee")


def other_model(work):
    """A device with another model, and no lessons."""

    def make(path):
        command("export", DINO, "--out", work.fresh("other"), "--device-out", path)

    return work.made("device-other", make)


class Feature(NamedTuple):
    """The three texts name `{x}`, the input of a size, and `{b}`, a fresh copy of `start`."""

    name: str
    sizes: tuple
    make_input: Callable
    start: Callable | None
    command: str
    python: str
    yardstick: str


FEATURES = [
    Feature(
        "info",
        ("ViT-Ti", "ViT-B"),
        bundle,
        None,
        "info {x}",
        "kj.Bundle({x}).info()",
        "bare.checksums({x})",
    ),
    Feature(
        "classify: photos",
        (1, 100, 1000),
        photos,
        coffee,
        f"classify {{b}} {{x}} --cost {SMALL_COST}",
        f"list(kj.Client({{b}}, cost={SMALL_COST}).classify_many(Path({{x}}).glob('*/*')))",
        "bare.classify({b}, {x})",
    ),
    Feature(
        "watch: frames",
        (100, 1000),
        video,
        coffee,
        f"watch {{b}} {{x}} --cost {SMALL_COST} --events",
        f"list(kj.Client({{b}}, cost={SMALL_COST}).events({{x}}))",
        "bare.watch({b}, {x})",
    ),
    Feature(
        "teach: photos",
        (4, 40),
        photos,
        coffee,
        "teach {b} --images {x}",
        "kj.Bundle({b}).teach({x})",
        "bare.model({b}, {x})",
    ),
    Feature(
        "teach --unlabelled: photos",
        (4, 40),
        photos,
        coffee,
        "teach {b} --unlabelled {x}",
        "kj.Bundle({b}).teach(unlabelled={x})",
        "bare.model({b}, {x})",
    ),
    Feature(
        "evaluate: photos",
        (20, 200),
        photos,
        lambda work: work.vit_ti(),
        "evaluate {b} --images {x} --cost 1 --label-column none",
        "kj.Bundle({b}).evaluate({x}, cost=1, label_column='none')",
        "bare.model({b}, {x})",
    ),
    Feature(
        "calibrate: photos",
        (4, 40),
        photos,
        lambda work: work.vit_ti(),
        "calibrate {b} --images {x} --label-column none",
        "kj.Bundle({b}).calibrate({x}, label_column='none')",
        "bare.model({b}, {x}, every_level=True)",
    ),
    Feature(
        "simulate: frames",
        (80, 800),
        lambda _, frames: frames,
        lambda work: work.vit_ti(),
        "simulate {b} --mbps 5 --deadline-ms 100 --latency-only --frames {x}",
        "kj.Bundle({b}).simulate(mbps=5, deadline_ms=100, latency_only=True, frames=int({x}))",
        "bare.vit({b})",
    ),
    Feature(
        "update",
        ("ViT-Ti", "ViT-B"),
        device_copy,
        other_model,
        "update {b} --from {x} --force",
        "kj.Bundle({b}).update({x}, force=True)",
        "bare.copy({x}, {b})",
    ),
    Feature(
        "create, with DINOv2-small: photos",
        (8, 80),
        photos,
        other_model,
        f"create {{b}}/own --images {{x}} --model {DINO}",
        f"kj.Bundle.create({{b}} + '/own', {{x}}, model='{DINO}')",
        f"import keras_janus as kj; kj.ViT.from_preset('{DINO}'); bare.model({{b}}, {{x}})",
    ),
    Feature(
        "export",
        ("ViT-Ti", "ViT-B"),
        lambda _, name: {"ViT-Ti": VIT_TI, "ViT-B": VIT_B}[name],
        None,
        "export {x} --out {b}",
        "kj.export_bundle(kj.ViT.from_preset({x}), {b})",
        "kj.ViT.from_preset({x}).save({b} + '.keras')",
    ),
    Feature(
        "tflite",
        ("ViT-Ti", "ViT-B"),
        bundle,
        None,
        "tflite {x} --out {b}.tflite",
        "kj.Bundle({x}).write_tflite({b} + '.tflite')",
        "import keras; keras.saving.load_model(*Path({x}).glob('cloud-*'))",
    ),
]


def all_features(work):
    for feature in FEATURES:
        for size in feature.sizes:
            yield "features", measured(work, feature, size)


def measured(work, feature, size):
    """Quick features are run in several turns, of which the median counts."""
    start = feature.start(work) if feature.start else None
    paths = {"x": str(feature.make_input(work, size)), "b": str(work.folder / "subject")}
    flags = shlex.split(feature.command.format(**{k: shlex.quote(x) for k, x in paths.items()}))
    literals = {key: repr(path) for key, path in paths.items()}
    ways = {"command": ["-m", "keras_janus", *flags]}
    for way, code in (("python", feature.python), ("yardstick", feature.yardstick)):
        imports = "from benchmarks import bare" if "bare." in code else "import keras_janus as kj"
        ways[way] = ["-c", f"from pathlib import Path; {imports}; {code.format(**literals)}"]

    runs = {way: [] for way in ways}
    while len(runs["command"]) < MOST_TURNS:
        for way, arguments in ways.items():
            work.fresh("subject", copy_of=start)
            runs[way].append(python(*arguments))
        if sum(run.seconds for each in runs.values() for run in each) > ENOUGH_SECONDS:
            break
    row = {"feature": feature.name, "input": size}
    row |= {f"{way}_s": median(run.seconds for run in each) for way, each in runs.items()}
    row["ratio"] = row["command_s"] / row["yardstick_s"]
    return row | {f"{way}_MB": max(run.peak_mb for run in each) for way, each in runs.items()}
