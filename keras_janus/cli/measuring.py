"""The commands that measure a bundle: its accuracy, its time, and its plans on a link."""

import itertools
import json
from collections.abc import Callable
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
from keras_janus.core.network import short_names
from keras_janus.core.profile import Profile
from keras_janus.core.terminal import cost_text, say
from keras_janus.core.threads import resolve_threads
from keras_janus.runtime import profiles, registry

_TRACES = option(group="Reading a trace")
_MACHINES = option(group="Machines")
# How `calibrate` prints whatever is not a share.
_FORMS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(["cost", "first_cost", "second_cost"], cost_text),
    **dict.fromkeys(["codec", "point", "mean_cost"], str),
    "images": lambda count: str(count or "-"),
    "bytes": "{:.0f}".format,
}


@options_of(Bundle.calibrate, max_images=option(least=4), minutes=option(least=0))
def calibrate(bundle: BundlePath, /, *, device_out: DeviceOut = None, **options: Any) -> None:
    with updated(bundle, device_out) as opened:
        found = opened.calibrate(**options)
    task = task_of(bundle)
    forms = _FORMS | {"variant": short_names(x["variant"] for x in found["levels"]).__getitem__}

    def show(title: str, rows: list[Row], columns: dict[str, str], text: int = 1) -> None:
        """`columns` has each heading's key."""
        if not any(row.get("top1") is not None for row in rows):
            columns.pop("Top-1", None)
        if rows:
            print(f"{title}\n")
            cells = (
                [forms.get(key, task.figure)(x[key]) for key in columns.values()] for x in rows
            )
            print_table(list(columns), cells, text=text)
            print()

    figures = {task.heading: "agreement", "At least": "agreement_at_least", "Images": "images"}
    levels = {"Model": "variant", "Cost": "cost", **figures, "Top-1": "top1"}
    show("Levels. `At least` holds with 95% confidence.", found["levels"], levels)
    cascades = {"--mean-cost": "mean_cost", "First": "variant", "Its cost": "first_cost"}
    cascades |= {"Second's": "second_cost", "Second passes": "second_share"}
    cascades |= {task.heading: "agreement", "Top-1": "top1"}
    title = "Cascades, each the best of many on these images, and so a little overestimated."
    show(title, found["cascades"], cascades, text=2)
    codecs = {"Codec": "codec", "Point": "point", "Bytes a token or image": "bytes", **figures}
    show("Codecs, for sending frames to a server.", found["codecs"], codecs)
    print("On images that the model itself was trained on, these figures are overestimates.")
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
    print_table(*table(rows, task_of(bundle)), keys=2)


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
