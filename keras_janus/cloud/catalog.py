"""The bundles that a server holds: loading them on an engine, choosing one, and reloading."""

import copy
import functools
import gc
import logging
import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.settings import DRAIN_SECONDS, Settings
from keras_janus.core.errors import MismatchError, UnknownModelError
from keras_janus.core.plan import Level
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule
from keras_janus.core.threads import resolve_threads, trim_heap
from keras_janus.runtime import profiler, profiles, registry
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.packet import Packets, model_hash_of
from keras_janus.runtime.pool import WorkerPool
from keras_janus.teaching.heads import model_id
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_SHORTEST_HASH = 8
# A second Keras worker fills the cores that the first leaves idle between operations, at no cost
# to a lone frame. A second worker of another runtime would take half of that frame's threads.
_KERAS_WORKERS = 2


class Model:
    """One bundle, ready to run. `slowdown` is its engine's recent time over the predicted time.

    `manifest` describes the network, as devices know it, and `heads` the answers that lessons give.
    `batches` says whether an engine runs several frames faster together than one by one.
    `num_features` is 0 for an embedding model, and on the edge file of an earlier release.
    """

    def __init__(self, bundle: BundleFolder, settings: Settings) -> None:
        self.manifest, self.heads, self.slowdown = bundle.manifest, read_heads(bundle), 1.0
        self.packets = Packets(bundle.manifest)
        self._levels = {level.key: level for level in read_calibration(bundle).levels}
        self.pool, self.profile = _open_pool(bundle, settings)
        self.batches = self.pool.engines[0].name not in registry.RUNTIMES
        self.num_features = self.manifest.task.has_classes * profiler.feature_width(
            self.pool.engines[0], self.manifest.model
        )
        self._cumulative_ms = functools.lru_cache(maxsize=256)(self.profile.cumulative_ms)

    def with_lessons_of(self, bundle: BundleFolder) -> "Model":
        """The model of a bundle with the same manifest. It shares these engines."""
        changed = copy.copy(self)
        changed.heads = read_heads(bundle)
        changed._levels = {level.key: level for level in read_calibration(bundle).levels}
        return changed

    def level(self, schedule: Schedule) -> Level:
        """With what was measured of this schedule, such as the threshold of "unknown"."""
        return self._levels.get((None, schedule)) or Level.unmeasured(self.manifest.model, schedule)

    def __str__(self) -> str:
        lessons = f" with {len(self.heads.lessons.lessons)} lessons" * self.heads.taught
        return f"model {self.manifest.model_hash[:16]}{lessons} on the {self.profile.engine} engine"

    def predicted_ms(self, schedule: Schedule, point: int) -> float:
        """What the profile says that finishing a frame takes."""
        times = self._cumulative_ms(schedule, self.manifest.geometry)
        return times[-1] - times[point]

    def has_hash(self, start: str) -> bool:
        return len(start) >= _SHORTEST_HASH and self.manifest.model_hash.startswith(start.lower())


class Catalog:
    """Version n is whatever the n-th folder held when it was last read."""

    def __init__(self, folders: Sequence[Path], settings: Settings) -> None:
        self.folders, self._settings = tuple(folders), settings
        self._reloading = threading.Lock()
        self.models: tuple[Model, ...] = ()
        for folder in folders:
            self.models += (self._open(folder, self.models),)

    def choose(
        self, version: str | None = None, model_hash: str | None = None, packet: bytes = b""
    ) -> tuple[str, Model]:
        """The first version that fits all that is given. A hash may stand for a version."""
        fitting = {str(number): model for number, model in enumerate(self.models, 1)}
        held = ", ".join(f"{n} ({m.manifest.model_hash[:16]})" for n, m in fitting.items())
        if version is not None:
            fitting = {n: m for n, m in fitting.items() if n == version or m.has_hash(version)}
            if not fitting:
                raise UnknownModelError(f"The versions here are {held}. Received: {version!r:.80}")
        if model_hash is not None:
            fitting = {n: m for n, m in fitting.items() if m.has_hash(model_hash)}
            if not fitting:
                asked = "No version here has" if version is None else "That version does not have"
                raise MismatchError(
                    f"{asked} the model hash {model_hash!r:.80}. The versions are {held}"
                )
        # Where none fits a packet, the first says why as it reads it.
        return max(fitting.items(), key=lambda item: item[1].has_hash(model_hash_of(packet)))

    def reload(self) -> list[tuple[int, str]]:
        """Reads each folder again, and returns a logging level and a line for each.

        A request that has its model keeps it, and the next one gets the new model.
        """
        with self._reloading:
            former = [weakref.ref(model) for model in self.models]
            report = self._replace_models()
            retired = [model for model in former if model() not in self.models]
        if retired:
            threading.Thread(target=_free, args=[retired], name="free", daemon=True).start()
        return report

    def _replace_models(self) -> list[tuple[int, str]]:
        # All change at once, so that a model which moves to another folder is never missing.
        models, report = list(self.models), []
        for index, (folder, former) in enumerate(zip(self.folders, self.models, strict=True)):
            version = f"Version {index + 1}, from {str(folder)!r},"
            try:
                models[index] = model = self._open(folder, [*self.models, *models])
            except Exception as error:  # Whatever is wrong with it, the former one still works.
                cause = str(error) or type(error).__name__
                report.append((logging.WARNING, f"{version} stays {former}: {cause}"))
            else:
                verb = "is still" if model is former else "is now"
                report.append((logging.INFO, f"{version} {verb} {model}"))
        self.models = tuple(models)
        return report

    def _open(self, folder: Path, loaded: Sequence[Model]) -> Model:
        bundle = BundleFolder.open(folder)
        alike = [model for model in loaded if model.manifest == bundle.manifest]
        if not alike:
            return Model(bundle, self._settings)
        same = (model for model in alike if model.heads.model_id == model_id(bundle))
        return next(same, None) or alike[0].with_lessons_of(bundle)


def check_bundles(folders: Sequence[Path], settings: Settings) -> None:
    """Finds what it can before the slow work of loading starts."""
    for folder in folders:
        _engine_names(BundleFolder.open(folder), settings)


def _free(retired: Sequence[weakref.ref[Model]]) -> None:
    """An engine holds cycles, which the collector might not reach for hours."""
    for _ in range(DRAIN_SECONDS):
        time.sleep(1)
        in_use = any(model() for model in retired)
        gc.collect()
        trim_heap()
        if not in_use:
            return


def _engine_names(bundle: BundleFolder, settings: Settings) -> list[str]:
    """The engines that `settings` allow. Raises if the bundle or machine lacks what one needs."""
    kind, providers = settings.engine, settings.provider
    if providers or kind in registry.RUNTIMES:
        return registry.usable_runtimes(bundle, kind, providers)
    bundle.require("cloud")
    return [*registry.usable_runtimes(bundle), "keras"] if kind == "auto" else ["keras"]


def _open_pool(bundle: BundleFolder, settings: Settings) -> tuple[WorkerPool, Profile]:
    """Warm engines, and one's profile. "auto" is Keras on a GPU, and else whichever is fastest.

    Keras's workers share one model. The others' are copies that divide the threads between them.
    """
    manifest = replace(bundle.manifest, networks=(bundle.manifest.model,))  # It runs no other.
    threads, workers, providers = settings.threads, settings.workers, settings.provider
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
        for name in _engine_names(bundle, settings)
    }
    first, profile = profiles.fastest(manifest, paths, load, slowness)
    if first.name not in registry.RUNTIMES:
        return WorkerPool(*[first] * (workers or _KERAS_WORKERS)), profile
    others = [load(first.name) for _ in range(copies - 1)]
    for engine in others:
        profiler.warm_up(engine, manifest)
    return WorkerPool(first, *others), profile
