"""Choosing the engine that a server runs on."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.profile import Profile
from keras_janus.core.threads import resolve_threads
from keras_janus.runtime import profiler, profiles, registry
from keras_janus.runtime.engine import Engine

logger = logging.getLogger("keras_janus")

ENGINES = ("auto", "keras", *registry.RUNTIMES)
# A second Keras worker fills the cores that the first leaves idle between operations, at no cost
# to a lone frame. A second worker of another runtime would take half of that frame's threads.
_KERAS_WORKERS = 2


@dataclass(frozen=True)
class ProfiledEngine:
    """`workers` run side by side, and `profile` describes one of them.

    `batches` says whether a worker runs several frames faster together than one by one.
    """

    workers: tuple[Engine, ...]
    profile: Profile
    batches: bool


def check_engine(kind: str) -> None:
    if kind not in ENGINES:
        raise ValueError(f"`engine` must be in {ENGINES}. Received: engine={kind!r}")


def engine_names(bundle: BundleFolder, kind: str, providers: Sequence[str] = ()) -> list[str]:
    """The engines that `kind` allows. Raises if the bundle or this machine lacks what one needs."""
    check_engine(kind)
    names = (
        []
        if kind == "keras" and not providers
        else registry.usable_runtimes(bundle, kind, providers)
    )
    if kind in ("auto", "keras") and not providers:
        bundle.require("cloud")
        names.append("keras")
    return names


def open_engine(
    bundle: BundleFolder,
    kind: str = "auto",
    threads: int | None = None,
    workers: int | None = None,
    providers: Sequence[str] = (),
) -> ProfiledEngine:
    """Loads and warms an engine. "auto" is Keras on a GPU, and else whichever measures fastest.

    Keras's workers share one model. The others' are copies that divide `threads` between them.
    """
    manifest = replace(
        bundle.manifest, networks=(bundle.manifest.model,)
    )  # The server runs no other.
    total, copies = resolve_threads(threads), workers or 1
    share = max(total // copies, 1)

    def load(name: str) -> Engine:
        logger.info("Loading the %s engine", name)
        if name != "keras":
            return registry.open_engine(bundle, name, share, providers, only=[None])
        if threads:  # TensorFlow reads this when it runs its first operation.
            os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
        from keras_janus.cloud.keras_stages import keras_engine

        return keras_engine(bundle)

    def slowness(name: str, profile: Profile) -> float:
        if name == "keras":
            return 0.0 if profile.engine.endswith("gpu") else 1.0
        return 1 / min(copies, total)

    paths = {
        name: profiles.profile_path(manifest, name, total if name == "keras" else share, providers)
        for name in engine_names(bundle, kind, providers)
    }
    first, profile = profiles.fastest(manifest, paths, load, slowness)
    if first.name not in registry.RUNTIMES:
        return ProfiledEngine((first,) * (workers or _KERAS_WORKERS), profile, batches=True)
    others = [load(first.name) for _ in range(copies - 1)]
    for engine in others:
        profiler.warm_up(engine, manifest)
    return ProfiledEngine((first, *others), profile, batches=False)
