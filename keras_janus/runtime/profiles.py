"""Keeping this machine's profiles, and taking the faster runtime by them."""

import functools
import hashlib
import json
import logging
import os
import platform
import subprocess
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from keras_janus import __version__
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.files import cache_folder, write_atomically
from keras_janus.core.profile import LEAST_R2, Profile
from keras_janus.core.threads import resolve_threads, trim_heap
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime import profiler
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.registry import RUNTIMES, open_engine, usable_runtimes

logger = logging.getLogger("keras_janus")


def profile_path(
    manifest: Manifest, engine: str, threads: int | None, providers: Sequence[str] = ()
) -> Path:
    """Where this machine keeps the profile. Weights do not matter to it; shapes and versions do."""
    runtime = RUNTIMES.get(engine)
    release = runtime.release() if runtime else version("tensorflow")
    software = [__version__, release, list(providers), [*IMAGE_CODECS, *TOKEN_CODECS]]
    machine = [platform.node(), platform.machine(), os.cpu_count(), resolve_threads(threads)]
    gpus = _gpus() if providers or not runtime else None
    model: list[object] = [manifest.architecture, manifest.quantize]
    for network in manifest.networks[1:]:
        held = runtime and runtime.role_of(network) in manifest.files
        model.append([network.name, repr(network.geometry), network.multiply_adds, held])
    key = json.dumps([model, software, machine, gpus], sort_keys=True)
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return cache_folder() / "profiles" / f"{engine}-{digest}.json"


def read_profile(path: Path) -> Profile | None:
    """The stored profile, or None if there is no readable one."""
    try:
        return Profile.from_json(json.loads(path.read_bytes()))
    except (OSError, ValueError, AttributeError):
        return None


def _good_profile(path: Path) -> Profile | None:
    stored = read_profile(path)
    return None if stored is None or stored.bad_fits else stored


def make_profile(path: Path, engine: Engine, manifest: Manifest, strict: bool = True) -> Profile:
    """Measures a warm engine, and stores the profile if the cache can be written.

    On a machine too busy for a good fit, what was stored before stays. Then `strict` raises, and
    otherwise an estimate stands in, which will do for a program that corrects it as it runs.
    """
    logger.info("Profiling %s on this machine", engine.name)
    profile, bad_fits = profiler.measure(engine, manifest)
    if bad_fits and strict:
        found = " and ".join(f"{r2:.3f} for {kind}" for kind, r2 in bad_fits.items())
        raise ValueError(
            f"This machine is too busy to profile {engine.name}: a stage's time must follow its "
            f"tokens with an R² of at least {LEAST_R2}. Received: {found}. "
            "Stop other programs, or use fewer threads."
        )
    if bad_fits:
        logger.info("This machine is too busy to profile, so %s starts on an estimate", engine.name)
        return profile
    try:
        write_atomically(path, json.dumps(profile.to_json(), indent=1).encode())
    except OSError as error:
        logger.warning("The profile could not be kept, and will be measured again: %s", error)
    return profile


def _sketch(beside: Path, engine: Engine, manifest: Manifest) -> Profile:
    """A rough profile of the loaded networks. It is kept, or it would be a third of each start."""
    networks = hashlib.sha256(repr(list(engine.models)).encode()).hexdigest()[:8]
    path = beside.with_suffix(f".sketch-{networks}.json")
    if stored := read_profile(path):
        return stored
    profile, bad_fits = profiler.sketch(engine, manifest)
    if not bad_fits:
        with suppress(OSError):  # A read-only device sketches each time.
            write_atomically(path, json.dumps(profile.to_json()).encode())
    return profile


def fastest(
    manifest: Manifest,
    paths: dict[str, Path],
    load: Callable[[str], Engine],
    slowness: Callable[[Profile], float] = lambda _: 1.0,
    strict: bool = False,
) -> tuple[Engine, Profile]:
    """The fastest of the engines that `paths` names, warm, with its profile.

    One engine at a time is in memory. `slowness` weighs their times.
    """
    loaded: dict[str, Engine] = {}

    def warm(name: str) -> Engine:
        if name not in loaded:
            loaded.clear()
            trim_heap()
            loaded[name] = profiler.warm_up(load(name), manifest)
        return loaded[name]

    def frame_ms(name: str) -> float:
        times = profiles[name].cumulative_ms(manifest.schedule, manifest.geometry)
        return times[-1] * slowness(profiles[name])

    profiles = {
        name: _good_profile(path) or make_profile(path, warm(name), manifest, strict)
        for name, path in paths.items()
    }
    chosen = min(profiles, key=frame_ms)
    return warm(chosen), profiles[chosen]


def edge_engine(
    bundle: BundleFolder,
    runtime: str = "auto",
    threads: int | None = None,
    providers: Sequence[str] = (),
    *,
    rough: bool = False,
    strict: bool = False,
    only: Collection[str | None] | None = None,
) -> tuple[Engine, Profile]:
    """The bundle on the fastest runtime that `runtime` allows, warm, with its profile.

    It loads `only` the networks of those names, unless a profile to be stored needs them all.
    With `rough`, a profile that is not stored and chooses no runtime is only sketched. `strict` is
    as for `make_profile`.
    """
    manifest, names = bundle.manifest, usable_runtimes(bundle, runtime, providers)
    paths = {name: profile_path(manifest, name, threads, providers) for name in names}
    load = functools.partial(open_engine, bundle, threads=threads, providers=providers)
    if all(map(_good_profile, paths.values())):
        load = functools.partial(load, only=only)
    elif rough and len(names) == 1:
        engine = profiler.warm_up(load(names[0], only=only), manifest)
        return engine, _sketch(paths[names[0]], engine, manifest)
    return fastest(manifest, paths, load, strict=strict)


@functools.cache
def _gpus() -> list[str | None]:
    """Their names, without loading a framework."""
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        names = None
    return [names, os.environ.get("CUDA_VISIBLE_DEVICES")]
