"""Keeping each network's discriminant true to the lessons, from their stored pictures."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from keras_janus.bundle.arrays import load_arrays, read_arrays, store_arrays
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import LEARNED, Lesson, Lessons, read_lessons, read_pictures
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile, kind_of_role
from keras_janus.bundle.shot import Shot
from keras_janus.bundle.writing import Writer, writing
from keras_janus.core.class_features import unit
from keras_janus.core.network import Network
from keras_janus.core.progress import track
from keras_janus.core.threads import single_blas_thread
from keras_janus.media.regions import WHOLE
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.registry import open_engine
from keras_janus.teaching.fitting import Basis, Examples, basis_of, fit
from keras_janus.teaching.heads import (
    class_names,
    features_key,
    head_roles,
    learners,
    own_classes,
)

logger = logging.getLogger("keras_janus")

# For each network, by picture.
Features = Mapping[Network, Mapping[str, np.ndarray]]
# Gives engines that hold these networks of the bundle.
OpenPool = Callable[[BundleFolder, Sequence[Network]], EnginePool]

_PICTURES_AT_ONCE = 64
_ROWS_A_FILE = 512  # So that a lesson rewrites few of the others' features.
# The next lesson reads the same files, whose names hold their hashes.
_load_again = lru_cache(maxsize=16)(load_arrays)


def open_pool(
    bundle: BundleFolder, networks: Sequence[Network], threads: int | None = None
) -> EnginePool:
    names = [network.name for network in networks]
    return EnginePool.sharing(threads, partial(open_engine, bundle, "litert", only=names))


def learned(bundle: BundleFolder) -> BundleFolder:
    """`bundle`, once each network whose discriminant is missing or damaged has learned anew."""
    roles = head_roles(bundle.manifest, read_lessons(bundle)).values()
    if all(bundle.has(role) and not bundle.problem(role) for role in roles):
        return bundle
    with writing(bundle.folder) as writer:
        return writer.commit(with_heads(writer, BundleFolder.open(bundle.folder).manifest))


def with_heads(
    writer: Writer, manifest: Manifest, fresh: Features | None = None, pools: OpenPool = open_pool
) -> Manifest:
    """`manifest`, whose files are in the folder, with just the discriminants of its lessons.

    A network runs on each picture whose features are neither stored nor among `fresh`.
    """
    bundle = BundleFolder(writer.folder, manifest)
    lessons, files = read_lessons(bundle), dict[str, StoredFile]()
    if lessons.lessons and not learners(manifest):
        logger.warning("%s keeps its lessons, but cannot use them. %s", writer.folder, REMEDY)
    for network, role in head_roles(manifest, lessons).items():
        key = features_key(manifest, network)
        stored, bases = (_roles(manifest, f"{kind}-{key}-") for kind in ("features", "basis"))
        parts = _parts(lessons, key)
        if (
            bundle.has(role)
            and {*stored} == {*parts}
            and not bases[1:]
            and _readable(bundle, [role])
        ):
            files |= {kept: manifest.files[kept] for kept in (role, *stored, *bases)}
            continue
        intact = _readable(bundle, stored)
        rows = _by_picture(intact.values()) | dict((fresh or {}).get(network, {}))
        if missing := [lesson for lesson in lessons.lessons if lesson.picture not in rows]:
            rows |= _features_anew(bundle, network, missing, pools(bundle, [network]))
        for part, pictures in parts.items():
            if part in intact:
                files[part] = manifest.files[part]
            else:
                table = np.array([rows[picture] for picture in pictures], np.float16)
                intact[part] = {"pictures": np.array(pictures, "S"), "rows": table}
                files |= store_arrays(writer, part, intact[part])
        former = next((Basis(**arrays) for arrays in _readable(bundle, bases[:1]).values()), None)
        examples = _examples(bundle, network, lessons, [intact[part]["rows"] for part in parts])
        with single_blas_thread():
            head = fit(examples, basis := basis_of(examples, former))
        files |= store_arrays(writer, role, vars(head))
        if basis is former:
            files[bases[0]] = manifest.files[bases[0]]
        else:
            name = hashlib.sha256(str(basis.digest).encode()).hexdigest()[:8]
            files |= store_arrays(writer, f"basis-{key}-{name}", vars(basis))
    rest = {k: x for k, x in manifest.files.items() if kind_of_role(k) not in LEARNED}
    return replace(manifest, files=rest | files)


REMEDY = (
    "Teaching a classifier takes the features of the classes that it has, which `finetune` stores "
    "and this one lacks. Give it labelled photos of each: keras-janus teach BUNDLE --known PHOTOS"
)


def _examples(
    bundle: BundleFolder, network: Network, lessons: Lessons, rows: Sequence[np.ndarray]
) -> Examples:
    """The photos of the model's own classes, and then the lessons, whose features are `rows`."""
    names = class_names(bundle.manifest, lessons)
    places = {name: place for place, name in reversed(list(enumerate(names)))}
    classes = np.array([places[lesson.label] for lesson in lessons.lessons], int)
    fresh, counts = np.zeros(len(classes), bool), (len(own_classes(bundle.manifest)), len(names))
    if not bundle.has(network.classes_role):
        return Examples(np.concatenate(rows), classes, fresh, 0, *counts)
    own = read_arrays(bundle, network.classes_role)
    return Examples(
        np.concatenate([own["rows"], *rows]),
        np.concatenate([own["classes"], classes]),
        np.concatenate([own["held_out"], fresh]),
        len(own["rows"]),
        *counts,
    )


def unit_features(engine: Engine, manifest: Manifest, network: Network, shot: Shot) -> np.ndarray:
    """What the network's classifier reads under its own schedule, at length 1."""
    outputs = engine.run(shot.frame(network), network.schedule, network=network.name)
    features = outputs.features if manifest.task.has_classes else outputs.values
    if features is None:
        raise BundleError(f"The file of the network {network} gives no features")
    return unit(features)


def _roles(manifest: Manifest, start: str) -> list[str]:
    return [role for role in manifest.files if role.startswith(start)]


def _parts(lessons: Lessons, key: str) -> dict[str, list[str]]:
    """The pictures of each file of features, by its role."""
    pictures = [lesson.picture for lesson in lessons.lessons]
    parts = (pictures[x : x + _ROWS_A_FILE] for x in range(0, len(pictures), _ROWS_A_FILE))
    return {
        f"features-{key}-{hashlib.sha256(''.join(part).encode()).hexdigest()[:8]}": part
        for part in parts
    }


def _readable(bundle: BundleFolder, roles: Iterable[str]) -> dict[str, dict[str, np.ndarray]]:
    found = {}
    for role in roles:
        try:
            found[role] = _load_again(bundle.file(role))
        except BundleError as error:
            logger.warning("%s, so it is made again", error)
    return found


def _by_picture(files: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    pairs = (zip(x["pictures"].astype(str).tolist(), x["rows"], strict=True) for x in files)
    return dict(itertools.chain.from_iterable(pairs))


def _features_anew(
    bundle: BundleFolder,
    network: Network,
    lessons: Sequence[Lesson],
    pool: EnginePool,
) -> dict[str, np.ndarray]:
    def run(stored: tuple[Lesson, bytes]) -> tuple[str, np.ndarray]:
        lesson, jpeg = stored
        shot = Shot(jpeg, bundle.manifest, WHOLE if lesson.stretched else None)
        with pool.borrowed() as engine:
            return lesson.picture, unit_features(engine, bundle.manifest, network, shot)

    pictures, rows = read_pictures(bundle, lessons), dict[str, np.ndarray]()
    starts = range(0, len(lessons), _PICTURES_AT_ONCE)
    for _ in track(starts, f"Teaching {len(lessons)} lessons to the network {network}"):
        rows.update(pool.map(run, list(itertools.islice(pictures, _PICTURES_AT_ONCE))))
    return rows
