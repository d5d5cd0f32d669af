"""`keras-janus demo`: pruning, a split, and a link that slows and dies, on a real model."""

import hashlib
import logging
import math
import tempfile
import time
from pathlib import Path
from typing import Annotated

from keras_janus import __version__
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError
from keras_janus.cli.common import option, print_table
from keras_janus.cli.demo_stand_ins import ThrottlingProxy, slowed_client
from keras_janus.cli.demo_views import draw_merges, sample_photo, write_views
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.files import cache_folder, check_output_file, write_atomically
from keras_janus.core.plan import Level, default_levels
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import token_counts
from keras_janus.core.terminal import say
from keras_janus.edge.client import Client
from keras_janus.edge.result import Result
from keras_janus.evaluation.evaluator import Evaluator, evaluate
from keras_janus.evaluation.trace import Trace
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_MODEL = "google/vit-base-patch16-224"
SLOWDOWN = 6.0
_COSTS = (1.0, 0.7, 0.5)
_GOOD_MBPS, _RTT_MS = 50.0, 10.0
_SLOW_LINK_BYTES = 48_000  # In the time of one deadline.
_FRAME_SECONDS = 0.6
_ROW = "{:>6}  {:<16}  {:>9}  {:<6}  {:>4}  {:>6}  {}"


def demo(
    *,
    model: str = _MODEL,
    picture: Path = Path("merges.png"),
    frames: Annotated[int, option(least=1)] = 4,
) -> None:
    """The bundle is cached, so a second run is quick.

    Args:
        model: A hub id, a checkpoint folder or a .keras file.
        picture: Where to draw the merges.
        frames: Frames on each of the four links.
    """
    check_output_file("--picture", picture, [Path(model)])
    bundle = cached_bundle(model)
    if bundle.manifest.takes_video:
        raise ValueError(f"The demo has a photo and no video. Received a video model: {model}")
    usual = logger.level
    logger.setLevel(logging.ERROR)  # The text below says what the client would warn of.
    try:
        engine, profile = edge_engine(bundle)
        _show_levels(bundle, Evaluator(bundle.manifest, WorkerPool(engine), read_heads(bundle)))
        with ServerProcess(bundle.folder, "--engine", "litert") as server:
            _show_cut(bundle, server.url, picture)
            _show_links(bundle, profile, server.port, frames)
    finally:
        logger.setLevel(usual)
    print("\nFor a fast classifier of your own classes, from a folder of photos for each:")
    print("  keras-janus create own/ --images photos/ --unlabelled more-photos/")


def _show_levels(bundle: BundleFolder, evaluator: Evaluator) -> None:
    levels = list(dict.fromkeys(_level_near(bundle, cost) for cost in _COSTS))
    with tempfile.TemporaryDirectory() as folder:
        views = write_views(Path(folder))
        answers = evaluate(evaluator, levels, views, [None] * len(views)).answers
    print("\n1. Pruning: less work, and what it does to the answers\n")
    has_classes, count, rows = bundle.manifest.task.has_classes, len(views), []
    for x in answers:
        agreement = x.scores.agreement.mean()
        same = f"{agreement * count:.0f} of {count}" if has_classes else f"{agreement:.3f}"
        rows.append([f"{x.cost:.0%}", f"{x.ms:.1f}", f"{answers[0].ms / x.ms:.1f}x", same])
    print_table(
        ["Work", "ms", "Speed-up", "Same answer" if has_classes else "Mean cosine"], rows, 0
    )
    print("\nThe work falls as similar tokens are merged. Each row is compared with the first.")
    print(f"Measured just now, on {count} crops of one photo: a glimpse, and no test set.")


def _show_cut(bundle: BundleFolder, server: str, picture: Path) -> None:
    print("\n2. Splitting: one model, cut between the device and a server\n")
    manifest, depth = bundle.manifest, bundle.manifest.geometry.num_layers
    point, cost = math.ceil(depth * 2 / 5), _level_near(bundle, 0.5).cost
    with Client(bundle.folder, server, point=point, cost=cost) as client:
        result = client.classify(sample_photo())
    plan = result.plan
    counts = [str(count) for count in token_counts(plan.schedule, manifest.geometry)[1:]]
    print("Tokens after each block:", *counts[: plan.point], "|cut|", *counts[plan.point :])
    print(
        f"Sent {result.bytes_sent:,} bytes of tokens, and no pixels, to a server on this machine."
    )
    for entry in result.top(3):
        say(f"  {entry['probability']:6.1%}  {entry['label']}")
    pixels = manifest.preprocessing.pixels(sample_photo())
    points = sorted({0, plan.point, (plan.point + depth) // 2, depth - 1})
    write_atomically(picture, draw_merges(bundle, pixels, plan.schedule, points))
    say(f"The merged patches are drawn in {picture}")


def _show_links(bundle: BundleFolder, profile: Profile, port: int, frames: int) -> None:
    unpruned_ms = profile.cumulative_ms(bundle.manifest.schedule, bundle.manifest.geometry)[-1]
    # The slowed device meets this alone only by pruning.
    deadline = max(round(0.8 * SLOWDOWN * unpruned_ms, -1), 40.0)
    print(f"\n3. Scheduling: {deadline:.0f} ms a frame, as the link slows, dies and comes back\n")
    print(f"Simulated: the link, by a proxy, and a device {SLOWDOWN:g} times slower than this one.")
    print(_ROW.format("Mbit/s", "Plan", "ms", "Answer", "Work", "Bytes", "Label"))
    in_time, slow_mbps = 0, round(_SLOW_LINK_BYTES * 8e-3 / deadline, 2)
    with (
        ThrottlingProxy(port, Trace.steady(_GOOD_MBPS, _RTT_MS)) as proxy,
        slowed_client(bundle.folder, proxy.url, deadline_ms=deadline, slowdown=SLOWDOWN) as client,
    ):
        for mbps in (_GOOD_MBPS, slow_mbps, 0.0, _GOOD_MBPS):
            proxy.play(Trace.steady(mbps, _RTT_MS))
            for _ in range(frames):
                result = client.classify(sample_photo())
                in_time += not result.late
                say(_row(mbps, result))
                time.sleep(max(_FRAME_SECONDS - result.latency_ms / 1e3, 0))
    print(f"\nAll {4 * frames} frames were answered, {in_time} of them in time.")
    print("Where the server is silent, the device takes over at the last safe moment.")


def _row(mbps: float, result: Result) -> str:
    plan, ms = result.plan, f"{'late ' * result.late}{result.latency_ms:.0f}"
    route = f"cut at block {plan.point}" if plan.point else f"send as {plan.codec}"
    side = "server" if result.answered_by == "cloud" else "device"
    work, sent = f"{(result.fallback or plan).cost:.0%}", f"{result.bytes_sent:,}"
    cells = f"{mbps:g}", route if plan.codec else "stay", ms, side, work, sent, result.label or "-"
    return _ROW.format(*cells)


def cached_bundle(model: str) -> BundleFolder:
    """The model's int8 bundle, made anew if a file has changed."""
    source = Path(model).resolve()
    files = [path for path in (source, *sorted(source.glob("*"))) if path.is_file()]
    key = [__version__, model, *((str(path), path.stat().st_mtime_ns) for path in files)]
    folder = cache_folder() / "demo" / hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    try:
        bundle = BundleFolder.open(folder)
        for role in bundle.manifest.files:
            bundle.file(role)
    except BundleError:
        from keras_janus.export.bundles import export_bundle, load_model

        bundle = BundleFolder.open(export_bundle(load_model(model), folder))
    return bundle


def _level_near(bundle: BundleFolder, cost: float) -> Level:
    levels = default_levels([bundle.manifest.model])
    return min(levels, key=lambda level: abs(level.cost - cost))
