"""Choosing the engine that a server runs on."""

import functools
import logging
from dataclasses import dataclass

from keras_janus.bundle.folder import Bundle
from keras_janus.edge import profiler
from keras_janus.edge.engine import EdgeEngine
from keras_janus.planning.latency import Profile
from keras_janus.threads import resolve_threads

logger = logging.getLogger("keras_janus")

ENGINES = ("auto", "keras", "litert")
_KERAS_ON_GPU = "keras-gpu"


@dataclass(frozen=True)
class ProfiledEngine:
    """`batches` says whether the engine runs several frames faster together than one by one."""

    engine: profiler.Engine
    profile: Profile
    batches: bool


def open_engine(bundle: Bundle, kind: str = "auto", threads: int | None = None) -> ProfiledEngine:
    """Loads and warms an engine. "auto" is Keras on a GPU, and else whichever measures faster."""
    if kind not in ENGINES:
        raise ValueError(f"`engine` must be in {ENGINES}. Received: engine={kind!r}")
    threads, manifest = resolve_threads(threads), bundle.manifest
    load = functools.cache(lambda name: _load(bundle, name, threads))

    def profile_of(name: str) -> Profile:
        path = profiler.profile_path(bundle, name, threads)
        return profiler.read_profile(path) or profiler.make_profile(path, load(name), manifest)

    def slowness(name: str) -> float:
        if profiles[name].engine == _KERAS_ON_GPU:
            return 0.0
        return profiles[name].cumulative_ms(manifest.schedule, manifest.geometry)[-1]

    if kind != "litert":
        bundle.require("cloud")
    profiles = {name: profile_of(name) for name in (ENGINES[1:] if kind == "auto" else [kind])}
    chosen = min(profiles, key=slowness)
    profiler.warm_up(load(chosen), manifest)
    return ProfiledEngine(load(chosen), profiles[chosen], batches=chosen == "keras")


def _load(bundle: Bundle, name: str, threads: int) -> profiler.Engine:
    logger.info("Loading the %s engine", name)
    if name == "litert":
        return EdgeEngine(bundle.file("edge"), bundle.manifest.geometry, threads)
    from keras_janus.cloud.engine import CloudEngine

    return CloudEngine(bundle)
