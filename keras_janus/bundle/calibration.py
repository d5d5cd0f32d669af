"""A bundle's measurements, as they are stored."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from keras_janus.bundle import migrate
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.bundle.migrate import MEASUREMENT_ROLES
from keras_janus.bundle.writing import Writer
from keras_janus.core.network import Network
from keras_janus.core.plan import (
    Calibration,
    Cascade,
    Level,
    Plan,
    Route,
    below_measured,
    default_levels,
)
from keras_janus.core.quality import EXACT, Quality
from keras_janus.core.schedule import Schedule
from keras_janus.core.task import OutputKind
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS

logger = logging.getLogger("keras_janus")


class _StoredLevel(msgspec.Struct):
    variant: str | None
    schedule: Schedule
    quality: Quality
    top1: float | None = None
    known: tuple[float, ...] = ()


class _StoredCascade(msgspec.Struct, array_like=True):
    """`first` and `second` are places among the levels. With a `codec`, the server is second."""

    first: int
    second: int
    codec: str | None
    threshold: float
    share: float | None
    agreement: float | None
    top1: float | None
    images: int


class _Stored(msgspec.Struct):
    """`kind` is that of the answers that were measured."""

    version: int
    kind: OutputKind
    levels: list[_StoredLevel]
    codecs: tuple[Route, ...]
    cascades: list[_StoredCascade]
    trained_on: frozenset[int] = frozenset()


def read_calibration(bundle: BundleFolder) -> Calibration:
    """The bundle's measurements, and estimates for what they lack. Each network has a level."""
    manifest, role = bundle.manifest, next(filter(bundle.has, MEASUREMENT_ROLES), None)
    data = role and migrate.calibration(json.loads(bundle.file(role).read_bytes()), manifest)
    if not data:
        found = default_calibration(manifest.networks)
    else:
        found = _calibration_of(stored := msgspec.convert(data, _Stored), manifest)
        if stored.kind != bundle.output_kind:  # Lessons have made it a classifier, or not.
            routes = tuple(replace(x, quality=_borrowed(x.quality)) for x in found.routes)
            found = Calibration(_borrowed_levels(found.levels), routes, (), found.trained_on)
    listed = {level.network for level in found.levels}
    others = [x for x in manifest.networks if x.has_own_weights and x not in listed]
    levels = found.plus(map(Level.unmeasured, others)).levels if others else found.levels
    return replace(found, levels=below_measured(levels))


def recover_calibration(bundle: BundleFolder) -> Calibration:
    """For a command that writes it anew, to which a damaged file is no obstacle."""
    for role in filter(bundle.has, MEASUREMENT_ROLES):
        if problem := bundle.problem(role):
            logger.warning("%s, so its figures go", problem)
            manifest = bundle.manifest.only_files(lambda role: role not in MEASUREMENT_ROLES)
            return read_calibration(replace(bundle, manifest=manifest))
    return read_calibration(bundle)


def default_calibration(networks: tuple[Network, ...]) -> Calibration:
    """The default levels, and the codecs that need no calibration."""
    routes = [Route(0, name, c.usual) for name, c in IMAGE_CODECS.items() if c.usual]
    for point in range(1, networks[0].exported.edge_only):
        routes += [Route(point, name, c.usual) for name, c in TOKEN_CODECS.items() if c.usual]
    return Calibration(default_levels(networks), tuple(routes))


def is_calibrated(bundle: BundleFolder) -> bool:
    """Adding a network measures that one alone. Only `calibrate` measures the model's own."""
    if not any(map(bundle.has, MEASUREMENT_ROLES)):
        return False
    found = read_calibration(bundle)
    pruned = [x.quality for x in found.levels[1:] if not x.network.has_own_weights]
    return any(x.images and not x.borrowed for x in (*pruned, *(x.quality for x in found.routes)))


def with_calibration(writer: Writer, manifest: Manifest, calibration: Calibration) -> Manifest:
    """Stores `calibration`, and returns the manifest that lists it."""
    places = {level.key: place for place, level in enumerate(calibration.levels)}
    levels = [
        _StoredLevel(x.network.name, x.schedule, x.quality, x.top1, x.known)
        for x in calibration.levels
    ]
    cascades = [
        _StoredCascade(
            places[x.first.key],
            places[x.second.level.key],
            x.second.codec,
            x.threshold,
            x.share,
            x.agreement,
            x.top1,
            x.images,
        )
        for x in calibration.cascades
    ]
    kind, version = BundleFolder(writer.folder, manifest).output_kind, migrate.CALIBRATION_VERSION
    stored = _Stored(version, kind, levels, calibration.routes, cascades, calibration.trained_on)
    files = writer.store_bytes(MEASUREMENT_ROLES[0], ".json", msgspec.json.encode(stored))
    return manifest.only_files(lambda role: role not in migrate.OUTDATED_ROLES).plus((), files)


def with_borrowed_figures(writer: Writer, new: Manifest, source: BundleFolder) -> Manifest:
    """For another precision: the levels of `source` rank as they did, but count as unmeasured."""
    levels = recover_calibration(source).only(new.networks.__contains__).levels
    if not any(level.network.has_own_weights and level.quality.images for level in levels):
        return new
    found = replace(default_calibration(new.networks), levels=_borrowed_levels(levels))
    return with_calibration(writer, new, found)


def _calibration_of(stored: _Stored, manifest: Manifest) -> Calibration:
    networks = {network.name: network for network in manifest.networks}
    levels = {
        place: Level(networks[x.variant], x.schedule, x.quality, x.top1, x.known)
        for place, x in enumerate(stored.levels)
        if x.variant in networks
    }
    cascades = []
    for x in stored.cascades:
        if x.first in levels and x.second in levels:
            route = Route(0, x.codec, IMAGE_CODECS[x.codec].prior) if x.codec else None
            figures = x.share, x.agreement, x.top1, x.images
            second = Plan(levels[x.second], route)
            cascades.append(Cascade(levels[x.first], x.threshold, second, *figures))
    return Calibration(tuple(levels.values()), stored.codecs, tuple(cascades), stored.trained_on)


def _borrowed_levels(levels: Sequence[Level]) -> tuple[Level, ...]:
    return tuple(Level(x.network, x.schedule, _borrowed(x.quality)) for x in levels)


def _borrowed(quality: Quality) -> Quality:
    return quality if quality == EXACT else replace(quality, borrowed=True)
