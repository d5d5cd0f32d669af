"""`keras-janus profile`."""

import json

from keras_janus.cli.common import AsJson, BundleArgument, Threads, print_table
from keras_janus.cli.runtimes import Providers, Runtime
from keras_janus.core.terminal import say


def profile(
    bundle: BundleArgument,
    threads: Threads = None,
    as_json: AsJson = False,
    runtime: Runtime = "auto",
    provider: Providers = None,
) -> None:
    """Fit this machine's latency model afresh for each runtime, and keep it."""
    from keras_janus.api import Bundle
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.core.profile import Profile
    from keras_janus.core.threads import resolve_threads
    from keras_janus.runtime import profiles, registry

    threads, providers, opened = resolve_threads(threads), provider or (), BundleFolder.open(bundle)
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
