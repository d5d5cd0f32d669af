"""A bundle's measurements, as they are stored."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError, Manifest
from keras_janus.bundle.writing import Writer
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.core.calibration import Calibration, below_measured, default_levels
from keras_janus.core.network import Network
from keras_janus.core.plan import Cascade, Level, Plan, Route
from keras_janus.core.quality import EXACT, Quality, share_interval
from keras_janus.core.schedule import Schedule

logger = logging.getLogger("keras_janus")

VERSION = 2
# Version 2 has a role of its own, so that a reader of version 1 passes it over and still answers.
_ROLE, _ROLE_OF_VERSION_1 = "measurements", "calibration"
MEASUREMENT_ROLES = (_ROLE, _ROLE_OF_VERSION_1)
# Tables of the PCA codecs, which are gone. Never read, but `result.model` hashes their entry.
TABLES_ROLE = "codec"
_UNCODED = "exact"


def read_calibration(bundle: BundleFolder) -> Calibration:
    """The bundle's measurements, and priors for what they lack. Each network has a level."""
    manifest = bundle.manifest
    role = next(filter(bundle.has, MEASUREMENT_ROLES), None)
    if role is None:
        found = default_calibration(manifest.networks)
    elif (data := json.loads(bundle.file(role).read_bytes()))["version"] > VERSION:
        raise BundleError(
            f"The calibration of {bundle.folder} has version {data['version']}, and this "
            f"keras_janus reads up to version {VERSION}. Upgrade keras_janus."
        )
    else:
        found = (_from_version_1 if data["version"] == 1 else _from_version_2)(data, manifest)
        # Earlier releases also measured the PCA codecs, which are gone.
        routes = tuple(x for x in found.routes if not x.point or x.codec in TOKEN_CODECS)
        found = replace(found, routes=routes)
        if data.get("kind", manifest.output_kind) != manifest.taught_kind:
            routes = tuple(replace(x, quality=_borrowed(x.quality)) for x in found.routes)
            found = Calibration(borrowed_levels(found.levels), routes, (), found.trained_on)
    listed = {level.network for level in found.levels}
    others = [x for x in manifest.networks if x.has_own_weights and x not in listed]
    levels = found.plus(map(Level.unmeasured, others)).levels if others else found.levels
    return replace(found, levels=below_measured(levels))


def borrowed_levels(levels: Sequence[Level]) -> tuple[Level, ...]:
    """For a model that is much the same: they rank as they did, but count as unmeasured."""
    return tuple(Level(x.network, x.schedule, _borrowed(x.quality)) for x in levels)


def _borrowed(quality: Quality) -> Quality:
    return quality if quality == EXACT else replace(quality, borrowed=True)


def recover_calibration(bundle: BundleFolder) -> Calibration:
    """For a command that writes it anew, to which a damaged file is no obstacle."""
    for role in filter(bundle.has, MEASUREMENT_ROLES):
        if problem := bundle.problem(role):
            logger.warning("%s, so its figures go", problem)
            files = {k: x for k, x in bundle.manifest.files.items() if k not in MEASUREMENT_ROLES}
            return read_calibration(replace(bundle, manifest=replace(bundle.manifest, files=files)))
    return read_calibration(bundle)


def default_calibration(networks: tuple[Network, ...]) -> Calibration:
    """The default levels, and the codecs that need no calibration."""
    routes = [Route(0, name, c.usual) for name, c in IMAGE_CODECS.items() if c.usual]
    for point in range(1, networks[0].exported.edge_only):
        routes += [Route(point, name, c.usual) for name, c in TOKEN_CODECS.items() if c.usual]
    return Calibration(default_levels(networks), tuple(routes))


def with_calibration(writer: Writer, manifest: Manifest, calibration: Calibration) -> Manifest:
    """Stores `calibration`, and returns the manifest that lists it."""
    about = {"version": VERSION, "kind": manifest.taught_kind}
    data = msgspec.json.encode(about | msgspec.to_builtins(_stored(calibration)))
    outdated = _ROLE_OF_VERSION_1, TABLES_ROLE
    files = {role: file for role, file in manifest.files.items() if role not in outdated}
    return replace(manifest, files=files | writer.store_bytes(_ROLE, ".json", data))


@dataclass(frozen=True)
class _Threshold:
    """Cascades whose second opinion is the exported model's, by the image's codec."""

    margin: float
    share: float | None
    agreement: dict[str, float | None]
    top1: float | None = None


@dataclass(frozen=True)
class _Level:
    schedule: Schedule
    quality: Quality
    cost: float = 1.0
    variant: str | None = None
    top1: float | None = None
    thresholds: tuple[_Threshold, ...] = ()
    known: tuple[float, ...] = ()


@dataclass(frozen=True)
class _Version2:
    """A cascade on the edge is: the places of its two levels, then its figures in their order."""

    levels: tuple[_Level, ...]
    codecs: tuple[Route, ...]
    trained_on: frozenset[int] = frozenset()
    cascades: tuple[tuple[int, int, float, Any, Any, Any, int], ...] = ()


def _stored(calibration: Calibration) -> _Version2:
    places = {level.key: place for place, level in enumerate(calibration.levels)}
    groups: dict[tuple[int, int, float], dict[str, Cascade]] = defaultdict(dict)
    for x in calibration.cascades:
        key = places[x.first.key], places[x.second.level.key], x.threshold
        groups[key][x.second.codec or _UNCODED] = x
    thresholds, rows = defaultdict(list), []
    for (first, second, margin), group in groups.items():
        x = group[_UNCODED]
        if len(group) > 1:
            agreement = {codec: each.agreement for codec, each in group.items()}
            thresholds[first].append(_Threshold(margin, x.share, agreement, x.top1))
        else:
            rows.append((first, second, margin, x.share, x.agreement, x.top1, x.images))
    levels = (
        _Level(
            x.schedule, x.quality, x.cost, x.network.name, x.top1, tuple(thresholds[at]), x.known
        )
        for at, x in enumerate(calibration.levels)
    )
    return _Version2(tuple(levels), calibration.routes, calibration.trained_on, tuple(rows))


def _from_version_2(data: dict[str, Any], manifest: Manifest) -> Calibration:
    stored, networks = msgspec.convert(data, _Version2), {x.name: x for x in manifest.networks}
    levels = {
        place: Level(networks[x.variant], x.schedule, x.quality, x.top1, x.known)
        for place, x in enumerate(stored.levels)
        if x.variant in networks
    }
    seconds = {_UNCODED: Plan(levels[0])}
    for name, codec in IMAGE_CODECS.items():
        seconds[name] = Plan(levels[0], Route(0, name, codec.prior))
    cascades = [
        Cascade(level, x.margin, seconds[codec], x.share, agreement, top1, level.quality.images)
        for place, level in levels.items()
        for x in stored.levels[place].thresholds
        for codec, agreement in x.agreement.items()
        if codec in seconds
        for top1 in [x.top1 if codec == _UNCODED else None]
    ]
    for first, second, margin, share, agreement, top1, images in stored.cascades:
        if first in levels and second in levels:
            figures = share, agreement, top1, images
            cascades.append(Cascade(levels[first], margin, Plan(levels[second]), *figures))
    return Calibration(tuple(levels.values()), stored.codecs, tuple(cascades), stored.trained_on)


@dataclass(frozen=True)
class _Version1:
    held_out_images: int
    ladder: tuple[_Level, ...]
    codecs: tuple[Route, ...]


def _from_version_1(data: dict[str, Any], manifest: Manifest) -> Calibration:
    if manifest.output_kind != "softmax":  # Version 1 measured every model as if it were one.
        return default_calibration((manifest.model,))
    stored = msgspec.convert(data, _Version1)

    def counted(quality: Quality) -> Quality:
        images = stored.held_out_images
        return replace(quality, images=images, lower=share_interval(quality.agreement, images)[0])

    levels = [Level(manifest.model, x.schedule, counted(x.quality)) for x in stored.ladder]
    levels[0] = replace(levels[0], quality=EXACT)
    routes = [replace(route, quality=counted(route.quality)) for route in stored.codecs]
    return Calibration(tuple(levels), tuple(routes))
