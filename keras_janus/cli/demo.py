"""`keras-janus demo`: first what it tells, and then the steps that it runs."""

import hashlib
import logging
import tempfile
import time
from collections.abc import Iterator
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
from keras_janus.core.schedule import token_counts
from keras_janus.core.terminal import say
from keras_janus.datasets.entries import Entry
from keras_janus.edge.client import Client
from keras_janus.edge.result import Result
from keras_janus.evaluation.evaluator import Evaluation, Evaluator, evaluate
from keras_janus.evaluation.trace import Trace
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_MODEL = "google/vit-base-patch16-224"
SLOWDOWN = 6.0
_COSTS = (1.0, 0.7, 0.5)
_GOOD_LINK = Trace.steady(50, 10)
_SLOW_LINK_BYTES = 48_000  # In the time of one deadline.
_FRAME_SECONDS = 0.6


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
        with tempfile.TemporaryDirectory() as folder:
            _show_levels(compare_levels(bundle, write_views(Path(folder))))
        with ServerProcess(bundle.folder, "--engine", "litert") as server:
            _show_cut(bundle, server.url, picture)
            _show_links(bundle, server.port, frames)
    finally:
        logger.setLevel(usual)
    print("\nFor a fast classifier of your own classes, from a folder of photos for each:")
    print("  keras-janus create own/ --images photos/ --unlabelled more-photos/")


def _show_levels(found: Evaluation) -> None:
    print("\n1. Pruning: less work, and what it does to the answers\n")
    cosines, count = not found.manifest.task.has_classes, len(found.entries)
    print_table(
        ["Work", "ms", "Speed-up", "Mean cosine" if cosines else "Same answer"],
        (
            [
                f"{x.cost:.0%}",
                f"{x.ms:.1f}",
                f"{found.answers[0].ms / x.ms:.1f}x",
                f"{x.scores.agreement.mean():.3f}"
                if cosines
                else f"{x.scores.agreement.sum():.0f} of {count}",
            ]
            for x in found.answers
        ),
        text=0,
    )
    print("\nThe work falls as similar tokens are merged. Each row is compared with the first.")
    print(f"Measured just now, on {count} crops of one photo: a glimpse, and no test set.")


def _show_cut(bundle: BundleFolder, server: str, picture: Path) -> None:
    print("\n2. Splitting: one model, cut between the device and a server\n")
    manifest, result = bundle.manifest, classify_across_cut(bundle, server)
    plan, depth = result.plan, manifest.geometry.num_layers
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


def _show_links(bundle: BundleFolder, port: int, frames: int) -> None:
    deadline = tight_deadline_ms(bundle)
    print(f"\n3. Scheduling: {deadline:.0f} ms a frame, as the link slows, dies and comes back\n")
    print(f"Simulated: the link, by a proxy, and a device {SLOWDOWN:g} times slower than this one.")
    row = "{:>6}  {:<16}  {:>9}  {:<6}  {:>4}  {:>6}  {}".format
    print(row("Mbit/s", "Plan", "ms", "Answer", "Work", "Bytes", "Label"))
    late = 0
    for rate, result in replay_links(bundle, port, deadline, frames):
        late += result.late
        time = f"{'late ' * result.late}{result.latency_ms:.0f}"
        say(row(f"{rate:g}", _plan(result), time, *_outcome(result)))
    print(f"\nAll {4 * frames} frames were answered, {4 * frames - late} of them in time.")
    print("Where the server is silent, the device takes over at the last safe moment.")


def _plan(result: Result) -> str:
    plan = result.plan
    if plan.codec is None:
        return "stay"
    return f"cut at block {plan.point}" if plan.point else f"send as {plan.codec}"


def _outcome(result: Result) -> tuple[str, str, str, str]:
    side = "server" if result.answered_by == "cloud" else "device"
    work = f"{(result.fallback or result.plan).cost:.0%}"
    return side, work, f"{result.bytes_sent:,}", result.label or "-"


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


def level_near(bundle: BundleFolder, cost: float) -> Level:
    levels = default_levels([bundle.manifest.model])
    return min(levels, key=lambda level: abs(level.cost - cost))


def compare_levels(bundle: BundleFolder, views: list[Entry]) -> Evaluation:
    """The exported model and a few cheaper levels, on each view."""
    levels = list(dict.fromkeys(level_near(bundle, cost) for cost in _COSTS))
    evaluator = Evaluator(bundle.manifest, WorkerPool(edge_engine(bundle)[0]), read_heads(bundle))
    return evaluate(evaluator, levels, views, [None] * len(views))


def classify_across_cut(bundle: BundleFolder, server: str) -> Result:
    """The photo at about half the work, with two fifths of the blocks on the device."""
    point, cost = -(-bundle.manifest.geometry.num_layers * 2 // 5), level_near(bundle, 0.5).cost
    with Client(bundle.folder, server, point=point, cost=cost) as client:
        return client.classify(sample_photo())


def tight_deadline_ms(bundle: BundleFolder) -> float:
    """A deadline that the slowed device meets alone only by pruning."""
    manifest, profile = bundle.manifest, edge_engine(bundle)[1]
    unpruned_ms = profile.cumulative_ms(manifest.schedule, manifest.geometry)[-1]
    return max(round(0.8 * SLOWDOWN * unpruned_ms, -1), 40.0)


def replay_links(
    bundle: BundleFolder, port: int, deadline_ms: float, frames: int
) -> Iterator[tuple[float, Result]]:
    """The photo `frames` times each on a good, slow, dead and good link, with its Mbit/s."""
    rates = 50.0, round(_SLOW_LINK_BYTES * 8e-3 / deadline_ms, 2), 0.0, 50.0
    with (
        ThrottlingProxy(port, _GOOD_LINK) as proxy,
        slowed_client(
            bundle.folder, proxy.url, deadline_ms=deadline_ms, slowdown=SLOWDOWN
        ) as client,
    ):
        for rate in rates:
            proxy.play(Trace.steady(rate, 10))
            for _ in range(frames):
                result = client.classify(sample_photo())
                yield rate, result
                time.sleep(max(_FRAME_SECONDS - result.latency_ms / 1e3, 0))
