"""`keras-janus profile`."""

import json

from keras_janus.cli.common import AsJson, BundleArgument, Threads, print_table


def profile(bundle: BundleArgument, threads: Threads = None, as_json: AsJson = False) -> None:
    """Fit this machine's latency model afresh, and keep it."""
    from keras_janus.bundle.folder import Bundle
    from keras_janus.runtime import profiler
    from keras_janus.runtime.engine import EdgeEngine

    opened = Bundle.open(bundle)
    manifest = opened.manifest
    engine = EdgeEngine(opened.file("edge"), manifest.geometry, threads)
    path = profiler.profile_path(opened, engine.name, engine.threads)
    fitted = profiler.make_profile(path, engine, manifest)
    if as_json:
        print(json.dumps(fitted.to_json()))
        return
    lines = dict(fitted.stages)
    for kind, costs in [("image", fitted.image_codecs), ("tokens", fitted.token_codecs)]:
        lines |= {f"encode {kind} as {name}": cost.encode for name, cost in costs.items()}
    print_table(
        ["Stage", "Fixed ms", "ms a token", "R squared"],
        (
            [name, f"{line.base:.3f}", f"{line.slope:.5f}", f"{line.r2:.3f}" if line.r2 else "-"]
            for name, line in lines.items()
        ),
    )
    total = fitted.cumulative_ms(manifest.schedule, manifest.geometry)[-1]
    print(f"\nThe whole model takes {total:.1f} ms on {engine.threads} threads.")
    print(f"Median error on schedules outside the fit: {fitted.error:.1%}. Kept in {path}")
