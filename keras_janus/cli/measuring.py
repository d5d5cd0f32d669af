"""The commands that measure a bundle: its accuracy, its time, and its plans on a link."""

import itertools
import json
from typing import Any

from keras_janus.api import Bundle, Row
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.common import (
    AsJson,
    BundlePath,
    DeviceOut,
    Providers,
    Runtime,
    Threads,
    option,
    options_of,
    print_json,
    print_table,
    task_of,
    updated,
)
from keras_janus.core.profile import Profile
from keras_janus.core.terminal import cost_text, say
from keras_janus.core.threads import resolve_threads
from keras_janus.runtime import profiles, registry

_TRACES = option(group="Reading a trace")
_MACHINES = option(group="Machines")


@options_of(Bundle.calibrate, max_images=option(least=4), minutes=option(least=0))
def calibrate(bundle: BundlePath, /, *, device_out: DeviceOut = None, **options: Any) -> None:
    with updated(bundle, device_out) as opened:
        found = opened.calibrate(**options)
    task = task_of(bundle)
    headings = [task.heading, "At least", "Images"]

    def figures(row: Row) -> list[str]:
        shares = row["agreement"], row["agreement_at_least"]
        return [*map(task.figure, shares), str(row["images"] or "-")]

    print("Levels. `At least` holds with 95% confidence.\n")
    print_table(
        ["Model", "Cost", *headings, "Top-1"],
        (
            [x["variant"] or "exported", cost_text(x["cost"]), *figures(x), task.figure(x["top1"])]
            for x in found["levels"]
        ),
    )
    if found["cascades"]:
        print("\nCascades, each the best of many on these images, and so a little overestimated.\n")
        shares = "second_share", "agreement", "top1"
        print_table(
            [
                "--mean-cost",
                "First",
                "Its cost",
                "Second's",
                "Second passes",
                task.heading,
                "Top-1",
            ],
            (
                [
                    f"{x['mean_cost']:g}",
                    x["variant"] or "exported",
                    *(cost_text(x[key]) for key in ("first_cost", "second_cost")),
                    *(task.figure(x[key]) for key in shares),
                ]
                for x in found["cascades"]
            ),
            text=2,
        )
    if found["codecs"]:
        print("\nCodecs, for sending frames to a server.\n")
        print_table(
            ["Codec", "Point", "Bytes a token or image", *headings],
            (
                [x["codec"], str(x["point"]), f"{x['bytes']:.0f}", *figures(x)]
                for x in found["codecs"]
            ),
        )
    print("\nOn images that the model itself was trained on, these figures are overestimates.")
    say(f"Calibrated {bundle}.")


@options_of(Bundle.evaluate)
def evaluate(bundle: BundlePath, /, *, as_json: AsJson = False, **options: Any) -> None:
    from keras_janus.evaluation.evaluator import table

    rows = Bundle(bundle).evaluate(**options)
    if as_json:
        print_json(rows)
        return
    images, labelled = rows[0]["images"], rows[0]["labelled"]
    print(f"{images} images, {labelled} with labels. Brackets are 95% intervals.\n")
    headings, cells = table(rows, task_of(bundle))
    # Accuracy goes before agreement, straight after the model, its cost and its time.
    order = sorted(range(len(headings)), key=lambda x: x > 2 and not headings[x].startswith("Top-"))
    headings, *cells = ([row[x] for x in order] for row in (headings, *cells))
    print_table(headings, cells, keys=2)


def profile(
    bundle: BundlePath,
    /,
    *,
    runtime: Runtime = "auto",
    providers: Providers = (),
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Unlike `Bundle.profile`, it shows each runtime's."""
    threads, opened = resolve_threads(threads), BundleFolder.open(bundle)
    manifest = opened.manifest
    for name in registry.usable_runtimes(opened, runtime, providers):
        found = Bundle(bundle).profile(runtime=name, providers=providers, threads=threads)
        if as_json:
            print(json.dumps(found))
            continue
        fitted = Profile.from_json(found)
        path = profiles.profile_path(manifest, name, threads, providers)
        lines = {k: line for k, line in fitted.stages.items() if not k.startswith("variant")}
        for kind, costs in [("image", fitted.image_codecs), ("tokens", fitted.token_codecs)]:
            lines |= {f"encode {kind} as {codec}": cost.encode for codec, cost in costs.items()}
        print_table(
            [f"Stage on {name}", "Fixed ms", "ms a token", "R squared"],
            (
                [stage, f"{x.base:.3f}", f"{x.slope:.5f}", f"{x.r2:.3f}" if x.r2 else "-"]
                for stage, x in lines.items()
            ),
        )
        total = fitted.cumulative_ms(manifest.schedule, manifest.geometry)[-1]
        print(f"\nThe whole model takes {total:.1f} ms on {name} with {threads} threads.")
        say(f"Median error on schedules outside the fit: {fitted.error:.1%}. Kept in {path}")
        print()


@options_of(
    Bundle.simulate,
    frames=option(least=1, most=1_000_000),
    max_images=option(least=1),
    rtt_ms=option(least=0),
    cloud_speedup=_MACHINES,
    edge_slowdown=_MACHINES,
    server_load=_MACHINES,
    interval_ms=_TRACES,
    time_unit=_TRACES,
    rate_unit=_TRACES,
    decimal_mark=_TRACES,
    time_column=_TRACES,
    rate_column=_TRACES,
    skip_unreadable=option(parse=False),
)
def simulate(bundle: BundlePath, /, *, as_json: AsJson = False, **options: Any) -> int:
    from keras_janus.evaluation.comparison import policy_table

    rows = Bundle(bundle).simulate(**options, skip_unreadable=True)
    if as_json:
        print_json(rows)
    else:
        for cell, same in itertools.groupby(rows, lambda row: (row["trace"], row["deadline_ms"])):
            say()
            say("{} at {:g} ms (simulated)".format(*cell))
            print_table(*policy_table(list(same)))
    skipped = set(map(str, options.get("trace", ()))) - {row["trace"] for row in rows}
    return int(bool(skipped))
