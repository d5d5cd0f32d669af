"""`keras-janus demo`."""

import logging
import tempfile
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from keras_janus.cli.common import print_table
from keras_janus.core.files import check_output_file, write_atomically
from keras_janus.core.terminal import say

if TYPE_CHECKING:
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.datasets.entries import Entry
    from keras_janus.edge.result import Result
    from keras_janus.evaluation.evaluate import Evaluation

logger = logging.getLogger("keras_janus")

_MODEL, _SMALL = "google/vit-base-patch16-224", "timm/mobilenetv3_large_100.ra_in1k"


def demo(
    model: Annotated[
        str, typer.Option(help="A hub id, a checkpoint folder or a .keras file.")
    ] = _MODEL,
    small: Annotated[
        str | None,
        typer.Option(
            help="A network to answer first. Default: MobileNetV3, for the default model."
        ),
    ] = None,
    picture: Annotated[Path, typer.Option(help="Where to draw the merges.")] = Path("merges.png"),
    frames: Annotated[int, typer.Option(min=1, help="Frames on each of the four links.")] = 6,
) -> None:
    """Show a cascade, pruning, a cut, an unsure frame and an outage, on a sample photo."""
    from keras_janus.cli.demo_steps import cached_bundle, compare_levels
    from keras_janus.cli.demo_views import write_views
    from keras_janus.cloud.server import ServerProcess

    check_output_file("--picture", picture, [Path(model)])
    bundle = cached_bundle(model, small or (_SMALL if model == _MODEL else None))
    if bundle.manifest.takes_video:
        raise ValueError(f"The demo has a photo and no video. Received a video model: {model}")
    usual = logger.level
    logger.setLevel(logging.ERROR)  # The text below says what the client would warn of.
    try:
        with tempfile.TemporaryDirectory() as folder:
            views = write_views(Path(folder))
            _show_cascade(bundle, views)
            print("\n2. Less work in the model itself, and what it does to the answers\n")
            _show_levels(compare_levels(bundle, views))
            with ServerProcess(bundle.folder, "--engine", "litert") as server:
                _show_cut(bundle, server.url, picture)
                _show_unsure(bundle, server.url)
                _show_links(bundle, server.port, frames)
    finally:
        logger.setLevel(usual)
    print()
    say(f"Try your own photos: keras-janus evaluate {bundle.folder} --images PHOTOS")


def _show_cascade(bundle: "BundleFolder", views: list["Entry"]) -> None:
    from keras_janus.cli.demo_steps import cascade_beside_whole

    print("\n1. A small network first, and the model for what it cannot tell\n")
    if not any(network.is_separate for network in bundle.manifest.networks):
        print("Left out: --small names a cheaper network with this model's classes.")
        return
    pairs, rows = cascade_beside_whole(bundle, views), []
    sure = [pair for pair in pairs if "second_pass" not in pair[0].stages_ms]
    unsure = [pair for pair in pairs if "second_pass" in pair[0].stages_ms]
    for name, some in (("Sure at once", sure), ("Asked again", unsure), ("All", pairs)):
        if some:
            ms, whole = (fmean(x.latency_ms for x in side) for side in zip(*some, strict=True))
            same = sum(ours.index == theirs.index for ours, theirs in some)
            rows.append([name, f"{ms:.1f}", f"{whole / ms:.1f}x", f"{same} of {len(some)}"])
    print_table(["Frames", "ms", "Speed-up", "Same answer"], rows)
    print("\nEach row is compared with the model alone. `calibrate` sets which frames are sure.")
    print("The gain depends on how many are: a portrait fits several classes, so few of these are.")


def _show_levels(found: "Evaluation") -> None:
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


def _show_cut(bundle: "BundleFolder", server: str, picture: Path) -> None:
    from keras_janus.cli.demo_picture import draw_merges
    from keras_janus.cli.demo_steps import classify_across_cut
    from keras_janus.cli.demo_views import sample_photo
    from keras_janus.core.schedule import token_counts

    print("\n3. One model, cut between the device and a server\n")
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


def _show_unsure(bundle: "BundleFolder", server: str) -> None:
    from keras_janus.cli.demo_steps import ask_when_unsure

    print("\n4. Answer on the device, and send only the frames that it is unsure of\n")
    if not bundle.manifest.task.has_classes:
        print("Left out: an embedding model has no classes to be unsure between.")
        return
    row = "{:>4}  {:<6}  {:<6}  {:>4}  {:>6}  {}".format
    print(row("Zoom", "Device", "Answer", "Work", "Bytes", "Label"))
    for zoom, result in ask_when_unsure(bundle, server):
        unsure = result.bytes_sent or "second_pass" in result.stages_ms or not result.sure
        say(row(f"{zoom:g}x", "unsure" if unsure else "sure", *_outcome(result)))
    print("\nUnsure means that its two best classes are close. `calibrate` sets how close.")


def _show_links(bundle: "BundleFolder", port: int, frames: int) -> None:
    from keras_janus.cli.demo_steps import SLOWDOWN, replay_links, tight_deadline_ms

    deadline = tight_deadline_ms(bundle)
    print(f"\n5. A deadline of {deadline:.0f} ms, on a link that slows, dies and comes back\n")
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


def _plan(result: "Result") -> str:
    plan = result.plan
    if plan.codec is None:
        return "stay"
    return f"cut at block {plan.point}" if plan.point else f"send as {plan.codec}"


def _outcome(result: "Result") -> tuple[str, str, str, str]:
    side = "server" if result.answered_by == "cloud" else "device"
    work = f"{(result.fallback or result.plan).cost:.0%}"
    return side, work, f"{result.bytes_sent:,}", result.label or "-"
