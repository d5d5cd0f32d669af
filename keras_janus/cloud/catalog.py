"""The bundles that a server holds: loading them on an engine, choosing one, and reloading."""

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
from keras_janus.core.clock import now_ms
from keras_janus.core.errors import MismatchError, UnknownModelError
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Level
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule
from keras_janus.core.threads import resolve_threads, trim_heap
from keras_janus.runtime import profiler, profiles, registry
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import WorkerPool
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_SHORTEST_HASH = 8
# A second Keras worker fills the cores that the first leaves idle between operations, at no cost
# to a lone frame. A second worker of another runtime would take half of that frame's threads.
_KERAS_WORKERS = 2


class Engines:
    """A bundle's exported model, warm. "auto" is Keras on a GPU, and else whichever is fastest.

    Keras's `workers` share one model, which `batches`: it runs frames faster together than one by
    one. The others' are copies that divide the threads between them.
    `num_features` is 0 for an embedding model, and on the edge file of an earlier release.
    """

    def __init__(self, bundle: BundleFolder, settings: Settings) -> None:
        self.manifest = manifest = replace(bundle.manifest, networks=(bundle.manifest.model,))
        total, copies = resolve_threads(settings.threads), settings.workers or 1
        share, providers = max(total // copies, 1), settings.provider

        def load(name: str) -> Engine:
            logger.info("Loading the %s engine", name)
            if name != "keras":
                return registry.open_engine(bundle, name, share, providers, only=[None])
            if settings.threads:  # TensorFlow reads this when it runs its first operation.
                os.environ["TF_NUM_INTRAOP_THREADS"] = str(total)
            from keras_janus.cloud.keras_stages import keras_engine

            return keras_engine(bundle)

        def slowness(profile: Profile) -> float:
            return {"keras-gpu": 0, "keras": 1}.get(profile.engine, 1 / min(copies, total))

        paths = {
            x: profiles.profile_path(manifest, x, total if x == "keras" else share, providers)
            for x in _engine_names(bundle, settings)
        }
        first, self.profile = profiles.fastest(manifest, paths, load, slowness)
        self.batches = first.name not in registry.RUNTIMES
        if self.batches:
            others = [first] * ((settings.workers or _KERAS_WORKERS) - 1)
        else:
            others = [profiler.warm_up(load(first.name), manifest) for _ in range(copies - 1)]
        self.pool, self.workers = WorkerPool(first, *others), 1 + len(others)
        features = profiler.feature_width(first, manifest.model)
        self.num_features = features if manifest.task.has_classes else 0
        self._cumulative_ms = functools.lru_cache(maxsize=256)(self.profile.cumulative_ms)
        self._slowdown = 1.0  # Recent times over the profile's.

    def predicted_ms(self, schedule: Schedule, point: int) -> float:
        times = self._cumulative_ms(schedule, self.manifest.geometry)
        return (times[-1] - times[point]) * self._slowdown

    def finish(self, states: Sequence[Activations], schedule: Schedule) -> list[Activations]:
        """Runs a batch on a free engine, and corrects the predictions by its time."""
        started, predicted = now_ms(), len(states) * self.predicted_ms(schedule, states[0].point)
        try:
            with self.pool.borrowed() as engine:
                outputs = engine.finish(states, schedule)
        except Exception as error:  # Not the sender's fault, even if it is a `ValueError`.
            raise RuntimeError(f"The engine failed: {error!r}") from error
        self._slowdown *= 0.9 + 0.1 * min((now_ms() - started) / max(predicted, 1e-3), 4)
        return outputs


def _engine_names(bundle: BundleFolder, settings: Settings) -> list[str]:
    """The engines that `settings` allow. Raises if the bundle or machine lacks what one needs."""
    kind, providers = settings.engine, settings.provider
    if providers or kind in registry.RUNTIMES:
        return registry.usable_runtimes(bundle, kind, providers)
    bundle.require("cloud")
    return [*registry.usable_runtimes(bundle), "keras"] if kind == "auto" else ["keras"]


def check_bundles(folders: Sequence[Path], settings: Settings) -> None:
    """Finds what it can before the slow work of loading starts."""
    for folder in folders:
        _engine_names(BundleFolder.open(folder), settings)


class Model:
    """One bundle, ready to run. It shares the engines of a `loaded` one with the same manifest.

    `manifest` describes the network, as devices know it, and `heads` the answers that lessons give.
    """

    def __init__(self, folder: Path, settings: Settings, loaded: Sequence["Model"]) -> None:
        bundle = BundleFolder.open(folder)
        self.name, self.manifest, self.heads = settings.name, bundle.manifest, read_heads(bundle)
        self._levels = {level.key: level for level in read_calibration(bundle).levels}
        alike = [model.engines for model in loaded if model.manifest == bundle.manifest]
        self.engines: Engines = alike[0] if alike else Engines(bundle, settings)
        self.identity = self.manifest, self.heads.model_id  # Tells a reload what has changed.

    def level(self, schedule: Schedule) -> Level:
        """With what was measured of this schedule, such as the threshold of "unknown"."""
        return self._levels.get((None, schedule)) or Level.unmeasured(self.manifest.model, schedule)

    def has_hash(self, start: str) -> bool:
        return len(start) >= _SHORTEST_HASH and self.manifest.model_hash.startswith(start.lower())

    def __str__(self) -> str:
        lessons = f" with {len(self.heads.lessons.lessons)} lessons" * self.heads.taught
        engine = self.engines.profile.engine
        return f"model {self.manifest.model_hash[:16]}{lessons} on the {engine} engine"


class Catalog:
    """Version n is whatever the n-th folder held when it was last read."""

    def __init__(self, folders: Sequence[Path], settings: Settings) -> None:
        self._folders, self._settings, self._reloading = folders, settings, threading.Lock()
        self.models: list[Model] = []
        for folder in folders:
            self.models.append(Model(folder, settings, self.models))
            if len(folders) > 1:
                version, model = len(self.models), str(self.models[-1])
                logger.info("Version %d, from %r, is %s", version, str(folder), model)

    def choose(
        self, version: str | None = None, model_hash: str | None = None, preferred: str = ""
    ) -> tuple[str, Model]:
        """The first version that fits all that is given. A hash may stand for a version.

        Of several it takes one with the `preferred` hash, which need not be here.
        """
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
        return max(fitting.items(), key=lambda item: item[1].has_hash(preferred))

    def reload(self) -> list[tuple[int, str]]:
        """Reads each folder again, and returns a logging level and a line for each.

        A request that has its model keeps it, and the next one gets the new model.
        """
        with self._reloading:
            models, report = list(self.models), []
            for index, (folder, former) in enumerate(zip(self._folders, self.models, strict=True)):
                version = f"Version {index + 1}, from {str(folder)!r},"
                try:
                    models[index] = model = Model(folder, self._settings, self.models + models)
                except Exception as error:  # Whatever is wrong with it, the former one still works.
                    cause = str(error) or type(error).__name__
                    report.append((logging.WARNING, f"{version} stays {former}: {cause}"))
                else:
                    verb = "is still" if model.identity == former.identity else "is now"
                    report.append((logging.INFO, f"{version} {verb} {model}"))
            kept = [model.engines for model in models]
            retired = weakref.WeakSet(x.engines for x in self.models if x.engines not in kept)
            self.models = models  # All at once, so that one which changes folder is never missing.
        if retired:
            threading.Thread(target=_free, args=[retired], name="free", daemon=True).start()
        return report


def _free(retired: weakref.WeakSet[Engines]) -> None:
    """An engine holds cycles, which the collector might not reach for hours."""
    for _ in range(DRAIN_SECONDS):
        time.sleep(1)
        in_use = bool(retired)
        gc.collect()
        trim_heap()
        if not in_use:
            return
