"""`keras-janus demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from keras_janus.bundle.folder import Bundle


def demo(
    model: Annotated[
        str, typer.Option(help="A hub id, a checkpoint folder or a .keras file.")
    ] = "google/vit-base-patch16-224",
    picture: Annotated[Path, typer.Option(help="Where to draw the merges.")] = Path("merges.png"),
    frames: Annotated[int, typer.Option(min=1, help="Frames on each of the four links.")] = 6,
) -> None:
    """Run the whole system on a sample photo."""
    from keras_janus.demo.steps import cached_bundle

    bundle = cached_bundle(model)
    _show_split(bundle, picture)
    _show_links(bundle, frames)
    print(f"\nThe bundle is {bundle.folder}")


def _show_split(bundle: "Bundle", picture: Path) -> None:
    from keras_janus.core.schedule import token_counts
    from keras_janus.demo.steps import classify_across_split, sample_photo

    result = classify_across_split(bundle, picture)
    plan = result.plan
    counts = [str(count) for count in token_counts(plan.schedule, bundle.manifest.geometry)[1:]]
    counts.insert(plan.point, "|cut|")
    print(
        f"\n{sample_photo().name}: LiteRT to block {plan.point}, then Keras, at alpha {plan.alpha}"
    )
    for entry in result.top():
        print(f"  {entry['probability']:6.1%}  {entry['label']}")
    print("Tokens after each block:", *counts)
    print(f"Bytes at the cut: {result.bytes_sent:,}")
    print("Time per stage:", ", ".join(f"{s} {ms:.1f} ms" for s, ms in result.stages_ms.items()))
    print(f"Picture of the merged patches: {picture}")


def _show_links(bundle: "Bundle", frames: int) -> None:
    from keras_janus.core.schedule import relative_cost
    from keras_janus.demo.steps import SLOWDOWN, replay_links, tight_deadline_ms

    deadline, geometry = tight_deadline_ms(bundle), bundle.manifest.geometry
    print(f"\nA real server behind a throttling proxy, and a deadline of {deadline:.0f} ms.")
    print(f"The device is simulated, as this machine slowed {SLOWDOWN:g} times.")
    row = "{:<5} {:>5} {:>5} {:<10} {:>7} {:<16} {:>9}  {}".format
    print(row("Link", "Point", "Cost", "Codec", "Bytes", "Answered by", "ms", "Label"))
    for link, result in replay_links(bundle, deadline, frames):
        plan = result.plan
        cost = relative_cost((result.fallback or plan).schedule, geometry)
        side = result.answered_by + " (fallback)" * (result.fallback is not None)
        time = f"{'late ' * result.late}{result.latency_ms:.0f}"
        sent = f"{result.bytes_sent:,}"
        print(
            row(link, plan.point, f"{cost:.2f}", plan.codec or "-", sent, side, time, result.label)
        )
