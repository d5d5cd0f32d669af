"""Choosing the engine that a server runs on."""

import logging
import os
from dataclasses import dataclass

from keras_janus.bundle.folder import Bundle
from keras_janus.core.profile import Profile
from keras_janus.core.threads import resolve_threads
from keras_janus.runtime import profiler
from keras_janus.runtime.engine import EdgeEngine

logger = logging.getLogger("keras_janus")

ENGINES = ("auto", "keras", "litert")
_KERAS_ON_GPU = "keras-gpu"
# A second Keras worker fills the cores that the first leaves idle between operations, at no cost
# to a lone frame. A second LiteRT worker would take half of that frame's threads.
_DEFAULT_WORKERS = {"keras": 2, "litert": 1}


@dataclass(frozen=True)
class ProfiledEngine:
    """`workers` run side by side, and `profile` describes one of them.

    `batches` says whether a worker runs several frames faster together than one by one.
    """

    workers: tuple[profiler.Engine, ...]
    profile: Profile
    batches: bool


def check_engine(kind: str) -> None:
    if kind not in ENGINES:
        raise ValueError(f"`engine` must be in {ENGINES}. Received: engine={kind!r}")


def open_engine(
    bundle: Bundle, kind: str = "auto", threads: int | None = None, workers: int | None = None
) -> ProfiledEngine:
    """Loads and warms an engine. "auto" is Keras on a GPU, and else whichever measures faster.

    LiteRT's workers are copies that divide `threads` between them. Keras's share one model.
    """
    check_engine(kind)
    manifest, total = bundle.manifest, resolve_threads(threads)
    counts = {name: workers or usual for name, usual in _DEFAULT_WORKERS.items()}
    share = max(total // counts["litert"], 1)
    loaded: dict[str, profiler.Engine] = {}

    def load(name: str) -> profiler.Engine:
        if name not in loaded:
            logger.info("Loading the %s engine", name)
            loaded[name] = _keras(bundle, threads) if name == "keras" else _litert(bundle, share)
        return loaded[name]

    def profile_of(name: str) -> Profile:
        path = profiler.profile_path(bundle, name, total if name == "keras" else share)
        return profiler.read_profile(path) or profiler.make_profile(path, load(name), manifest)

    def slowness(name: str) -> float:
        if profiles[name].engine == _KERAS_ON_GPU:
            return 0.0
        frame_ms = profiles[name].cumulative_ms(manifest.schedule, manifest.geometry)[-1]
        return frame_ms if name == "keras" else frame_ms / min(counts[name], total)

    if kind != "litert":
        bundle.require("cloud")
    profiles = {name: profile_of(name) for name in (ENGINES[1:] if kind == "auto" else [kind])}
    chosen = min(profiles, key=slowness)
    first, batches = load(chosen), chosen == "keras"
    others = [first if batches else _litert(bundle, share) for _ in range(counts[chosen] - 1)]
    engines = (first, *others)
    for engine in set(engines):
        profiler.warm_up(engine, manifest)
    return ProfiledEngine(engines, profiles[chosen], batches)


def _litert(bundle: Bundle, threads: int) -> profiler.Engine:
    return EdgeEngine(bundle.file("edge"), bundle.manifest.geometry, threads)


def _keras(bundle: Bundle, threads: int | None) -> profiler.Engine:
    if threads:  # TensorFlow reads this when it runs its first operation.
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    from keras_janus.cloud.engine import CloudEngine

    return CloudEngine(bundle)
