"""Computing each network's features and discriminant from the lessons, and caching both.

Every file in the cache is named after what it was computed from or after its content. So anyone
may add to it without a lock, and deleting it loses no lesson: features are computed again from
the stored pictures, which are a little smaller than the photos were.
"""

import hashlib
import io
import itertools
import logging
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder, History
from keras_janus.bundle.lessons import CACHE, INDEX, Index, Lesson, Lessons, write_own_lessons
from keras_janus.bundle.manifest import (
    FIGURES_ROLE,
    LESSONS_ROLE,
    UNLABELLED_ROLE,
    BundleError,
    Manifest,
    is_lessons_role,
)
from keras_janus.bundle.writing import Writer, named_after_content, npz
from keras_janus.core.files import write_atomically
from keras_janus.core.network import Network
from keras_janus.core.photo_record import unit
from keras_janus.core.task import TASKS
from keras_janus.core.threads import single_blas_thread
from keras_janus.media.preprocessing import WHOLE
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.registry import open_engine
from keras_janus.teaching.discriminant import Discriminant, Figures, SmallDiscriminant
from keras_janus.teaching.fitting import Basis, Examples, basis_of, fit
from keras_janus.teaching.heads import Heads, features_key, head_names
from keras_janus.teaching.self_training import (
    TrainingSet,
    cross_validate,
    fit_small,
    photos_of,
    refit,
)

logger = logging.getLogger("keras_janus")

T = TypeVar("T")
# For each network, by picture.
Features = Mapping[Network, Mapping[str, np.ndarray]]
# Gives engines that hold these networks of the bundle.
OpenPool = Callable[[BundleFolder, Sequence[Network]], WorkerPool]

_FIGURES = "cross-validation.npz"
NEEDS_KNOWN = (
    "Teaching a classifier takes the features of the classes that it has, which `finetune` stores "
    "and this one lacks. Give it labelled photos of each: keras-janus teach {} --known PHOTOS"
)


@dataclass(frozen=True)
class Learned:
    """`published` has the suffix and content, by role, of each file that carries the lessons."""

    heads: Heads
    published: dict[str, tuple[str, bytes]]


def open_pool(
    bundle: BundleFolder, networks: Sequence[Network], threads: int | None = None
) -> WorkerPool:
    names = [network.name for network in networks]
    return WorkerPool.sharing(threads, partial(open_engine, bundle, "litert", only=names))


def read_heads(bundle: BundleFolder, pools: OpenPool = open_pool) -> Heads:
    """From the cache, or else fitted now. Raises if the model cannot use the folder's lessons."""
    if bundle.lessons.lessons and not bundle.can_learn(bundle.manifest.model):
        raise BundleError(unusable_lessons(bundle))
    cached = {x.role: _cached_head(bundle, name) for x, name in head_names(bundle).items()}
    found = {role: head for role, head in cached.items() if head}
    return Heads(bundle, found) if len(found) == len(cached) else learn(bundle, pools=pools).heads


def unusable_lessons(bundle: BundleFolder) -> str:
    return (
        f"{bundle.folder} has lessons that its model cannot use, and does not answer without "
        f"them. {NEEDS_KNOWN.format(bundle.folder)}. Or delete them with `teach --forget`"
    )


def learn(
    bundle: BundleFolder, fresh: Features | None = None, pools: OpenPool = open_pool
) -> Learned:
    """A network runs on each picture whose features are neither stored nor among `fresh`."""
    lessons, manifest, names = bundle.lessons, bundle.manifest, head_names(bundle)
    files = {LESSONS_ROLE: (".json", msgspec.json.encode(lessons))} if lessons.lessons else {}
    if len(bundle.unlabelled):
        files[UNLABELLED_ROLE] = ".npz", npz(bundle.unlabelled.arrays)
    features: dict[Network, np.ndarray] = {}
    for network in filter(bundle.can_learn, manifest.weight_sets):
        rows = _features(bundle, network, (fresh or {}).get(network, {}), pools)
        if rows is not None:
            features[network] = rows
            files |= _published(bundle, network, rows)
    heads = _heads(bundle, names, features)
    if manifest.frozen in names:  # So that a device has the very thresholds that were reported.
        with suppress(OSError):
            files[FIGURES_ROLE] = ".npz", (bundle.folder / CACHE / _FIGURES).read_bytes()
    if bundle.has_database:  # Or the model's files have it all.
        for role, (suffix, content) in files.items():
            stored = named_after_content(role, suffix, hashlib.sha256(content).hexdigest())
            _cache(bundle, stored.name, content)
    return Learned(Heads(bundle, heads), files)


def commit(
    writer: Writer,
    manifest: Manifest,
    history: History | None = None,
    published_at: int | None = None,
) -> BundleFolder:
    """As `Writer.commit`. The lessons are learned first, so that no running client has to."""
    bundle = BundleFolder(writer.folder, manifest)
    if bundle.lessons.lessons and not bundle.can_learn(manifest.model):
        logger.warning("%s", unusable_lessons(bundle))
    learned = learn(bundle)
    if writer.held and writer.held.own.unlabelled and not len(bundle.unlabelled):
        logger.warning("The unlabelled photos of %s were for other networks", bundle.folder)
    tidy_cache(bundle := writer.commit(manifest, history, published_at), learned)
    if unused := bundle.unused_ids():  # The pictures of lessons that the source has dropped.
        write_own_lessons(bundle.folder, bundle.own, deleted=unused)
    return bundle


def tidy_cache(bundle: BundleFolder, learned: Learned, *, keep_former: bool = True) -> None:
    """Lists the lessons' files for devices that update from here, and deletes outdated files.

    The caller holds the folder's lock. With `keep_former`, a rollback finds its features.
    """
    wanted = [_FIGURES]
    for network, name in head_names(bundle).items():
        wanted += [f"{name}.npz", _basis_file(bundle, network)]
    if bundle.has_database:
        files = {
            role: named_after_content(role, suffix, hashlib.sha256(content).hexdigest())
            for role, (suffix, content) in learned.published.items()
        }
        _cache(bundle, INDEX, msgspec.json.encode(Index(files, bundle.changed_at)))
        wanted += [INDEX, *(file.name for file in files.values())]
    if keep_former and bundle.history.former:
        former = BundleFolder(bundle.folder, bundle.history.former)
        keys = {features_key(former, network) for network in former.manifest.weight_sets}
        keys -= {features_key(bundle, network) for network in bundle.manifest.weight_sets}
        wanted += [f"features-{key}-" for key in keys]
    for path in bundle.folder.glob(f"{CACHE}/*"):
        if not path.name.startswith(tuple(wanted)):
            with suppress(OSError):
                path.unlink()


def unit_features(
    engine: Engine, manifest: Manifest, network: Network, shot: DecodedImage
) -> np.ndarray:
    """What the network's classifier reads under its own schedule, at length 1."""
    outputs = engine.run(shot.frame(network), network.schedule, network=network.name)
    embeds = network is manifest.frozen or not manifest.task.has_classes
    features = outputs.values if embeds else outputs.features
    if features is None:
        raise BundleError(f"The file of the network {network} gives no features")
    return unit(features)


def _published(
    bundle: BundleFolder, network: Network, rows: np.ndarray
) -> dict[str, tuple[str, bytes]]:
    files = {}
    if bundle.lessons.lessons:
        pictures = np.array([lesson.picture for lesson in bundle.lessons.lessons], "S")
        content = npz({"pictures": pictures, "rows": rows})
        files[f"features-{features_key(bundle, network)}"] = ".npz", content
    if bundle.weights_id(network) in bundle.own.known:
        files[network.classes_role] = ".npz", bundle.class_features(network)
    return files


def _heads(
    bundle: BundleFolder, names: Mapping[Network, str], features: Mapping[Network, np.ndarray]
) -> dict[str, Discriminant]:
    """By role, each discriminant of these `names` for which there are the lessons' `features`."""
    manifest, taught = bundle.manifest, bool(bundle.lessons.lessons)
    wanted = {x: name for x, name in names.items() if x in features or not taught}
    cached = {network: _cached_head(bundle, name) for network, name in wanted.items()}
    if all(cached.values()):
        return {network.role: head for network, head in cached.items() if head}
    with single_blas_thread():
        heads = {
            network: _fit(bundle, network, features[network])
            for network in wanted
            if network is not manifest.frozen
        }
        if manifest.frozen in wanted:
            heads |= _self_trained(bundle, heads.get(manifest.model), features)
    for network, head in heads.items():
        _cache(bundle, f"{names[network]}.npz", npz(vars(head)))
    return {network.role: head for network, head in heads.items()}


def _self_trained(
    bundle: BundleFolder, first: Discriminant | None, features: Mapping[Network, np.ndarray]
) -> dict[Network, Discriminant]:
    """The frozen network's discriminant, and an embedding model's again. `first` is the model's."""
    manifest, frozen = bundle.manifest, bundle.manifest.frozen
    assert frozen is not None
    photos = photos_of(
        bundle, first, *(features.get(x, np.empty(0)) for x in (manifest.model, frozen))
    )
    figures, heads = _figures(bundle, frozen, photos), dict[Network, Discriminant]()
    if first and len(bundle.unlabelled) and not manifest.task.has_classes:
        heads[manifest.model], photos = refit(photos, first, figures)
    return heads | {frozen: fit_small(photos, figures)}


def _figures(bundle: BundleFolder, frozen: Network, photos: TrainingSet) -> Figures:
    """Cross-validation is slow, so it is redone only once the lessons have grown by 5%."""

    def digest(count: int) -> str:
        first = Lessons(bundle.classes, bundle.lessons.lessons[:count])
        keys = [features_key(bundle, network) for network in (bundle.manifest.model, frozen)]
        return " ".join([first.digest, bundle.unlabelled.digest, *keys])

    def stored(arrays: dict[str, np.ndarray]) -> Figures | None:
        count, of = int(arrays.pop("count")), arrays.pop("digest")
        return (
            Figures(**arrays) if of == digest(count) and photos.labelled <= 1.05 * count else None
        )

    paths = [bundle.folder / CACHE / _FIGURES, *bundle.folder.glob(f"{FIGURES_ROLE}-*.npz")]
    for figures in filter(None, _readable(paths, stored)):
        return figures
    figures = cross_validate(photos, TASKS[bundle.output_kind])
    of = {"count": photos.labelled, "digest": digest(photos.labelled)}
    _cache(bundle, _FIGURES, npz(vars(figures) | of))
    return figures


def _features(
    bundle: BundleFolder, network: Network, fresh: Mapping[str, np.ndarray], pools: OpenPool
) -> np.ndarray | None:
    """A row for each lesson. None if this network cannot get them all, and the model can."""
    name, rows = f"features-{features_key(bundle, network)}-*.npz", dict(fresh)
    paths = itertools.chain(bundle.folder.glob(name), bundle.folder.glob(f"{CACHE}/{name}"))
    for pictures, stored in _readable(paths, lambda x: (x["pictures"].astype(str), x["rows"])):
        rows |= zip(pictures.tolist(), stored, strict=True)
    missing = [lesson for lesson in bundle.lessons.lessons if lesson.picture not in rows]
    if lacking := bundle.without_pictures(missing):
        for role in filter(is_lessons_role, bundle.manifest.files):
            bundle.file(role)  # Raises if that is the cause.
        if network is not bundle.manifest.model:
            return None
        raise BundleError(
            f"{len(lacking)} lessons of {bundle.folder}, such as for {lacking[0].label!r}, have no "
            "features for this model, and their pictures are only where they were taught"
        )
    if missing:
        rows |= _computed(bundle, network, missing, pools(bundle, [network]))
    return np.array([rows[lesson.picture] for lesson in bundle.lessons.lessons], np.float16)


def _computed(
    bundle: BundleFolder, network: Network, lessons: Sequence[Lesson], pool: WorkerPool
) -> dict[str, np.ndarray]:
    def run(lesson: Lesson) -> tuple[str, np.ndarray]:
        shot = DecodedImage(
            bundle.picture(lesson), bundle.manifest, WHOLE if lesson.stretched else None
        )
        with pool.borrowed() as engine:
            return lesson.picture, unit_features(engine, bundle.manifest, network, shot)

    return dict(pool.map(run, lessons, f"Teaching the lessons to the network {network}"))


def _fit(bundle: BundleFolder, network: Network, rows: np.ndarray) -> Discriminant:
    examples = _examples(bundle, network, rows)
    basis_file = _basis_file(bundle, network)
    paths = [bundle.folder / CACHE / basis_file]
    former = next(_readable(paths, lambda arrays: Basis(**arrays)), None)
    if (basis := basis_of(examples, former)) is not former:
        _cache(bundle, basis_file, npz(vars(basis)))
    return fit(examples, basis)


def _basis_file(bundle: BundleFolder, network: Network) -> str:
    return f"basis-{features_key(bundle, network)}.npz"


def _examples(bundle: BundleFolder, network: Network, rows: np.ndarray) -> Examples:
    """The photos of the model's own classes, and then the lessons, whose features are `rows`."""
    classes, counts = bundle.lesson_classes, (len(bundle.manifest.classes), len(bundle.classes))
    own = {"rows": rows[:0], "classes": classes[:0], "held_out": np.zeros(0, bool)}
    if bundle.class_features_id(network):
        own = dict(np.load(io.BytesIO(bundle.class_features(network))))
    first = len(own["rows"])
    return Examples(
        np.concatenate([own["rows"], rows.reshape(-1, own["rows"].shape[1])]),
        np.concatenate([own["classes"], classes]),
        np.concatenate([own["held_out"], np.zeros(len(classes), bool)]),
        first,
        *counts,
        tuple(first + n for n, lesson in enumerate(bundle.lessons.lessons) if lesson.correction),
    )


def _cached_head(bundle: BundleFolder, name: str) -> Discriminant | None:
    paths = [bundle.folder / CACHE / f"{name}.npz"]

    def head(arrays: dict[str, np.ndarray]) -> Discriminant:
        return SmallDiscriminant(**arrays) if "scale" in arrays else Discriminant(**arrays)

    return next(_readable(paths, head), None)


def _readable(paths: Iterable[Path], make: Callable[[dict[str, np.ndarray]], T]) -> Iterator[T]:
    """Each file's record. One that is gone, damaged or of another release is skipped."""
    for path in paths:
        faults = OSError, ValueError, EOFError, KeyError, TypeError, RuntimeError
        with suppress(*faults, zipfile.BadZipFile), path.open("rb") as file:
            yield make(dict(np.load(file)))


def _cache(bundle: BundleFolder, name: str, content: bytes) -> None:
    path = bundle.folder / CACHE / name
    with suppress(OSError):  # The folder may be read-only, or the disk full.
        if not (path.exists() and path.read_bytes() == content):
            write_atomically(path, content)
