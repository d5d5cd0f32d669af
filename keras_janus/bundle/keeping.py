"""Replacing a bundle without losing what took minutes to train or to measure."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from keras_janus.bundle.calibration import (
    MEASUREMENT_ROLES,
    TABLES_ROLE,
    borrowed_levels,
    default_calibration,
    read_calibration,
    recover_calibration,
    with_calibration,
)
from keras_janus.bundle.folder import MANIFEST, BundleFolder
from keras_janus.bundle.lessons import TAUGHT, with_lessons_of
from keras_janus.bundle.manifest import BundleError, Manifest, is_cloud_role, kind_of_role
from keras_janus.bundle.writing import Writer, updating, writing
from keras_janus.core.calibration import Calibration
from keras_janus.core.network import Network

logger = logging.getLogger("keras_janus")

_WORK_FILES = (
    "distilled-*",
    "network-*",
    "keras-*.keras",
    "measurements-*",
    "calibration-*",
    "lessons-*",
    "pictures-*",
)


def copy_bundle(bundle: BundleFolder, folder: Path) -> BundleFolder:
    """Makes `folder` hold the same bundle, and what it had itself that still holds."""
    with suppress(BundleError):
        if not bundle.has("cloud") and BundleFolder.open(folder).has("cloud"):
            raise ValueError(f"{folder} holds a full bundle, and {bundle.folder} is a device copy")
    with writing(folder) as writer:
        former = intact_part(folder)
        new = replace(
            bundle.manifest, files={x: writer.copy(bundle, x) for x in bundle.manifest.files}
        )
        if former and _has_same_stages(former, new) and "onnx" not in new.files:
            with suppress(BundleError):
                roles = [x for x in ("onnx", "onnx-weights") if former.has(x) and former.file(x)]
                new = new.plus((), {role: former.manifest.files[role] for role in roles})
        return writer.commit(with_survivors(writer, new, former, copied=True))


def _has_same_stages(former: BundleFolder, new: Manifest) -> bool:
    sizes = ({x.name for x in y.networks if not x.has_own_weights} for y in (former.manifest, new))
    return former.manifest.same_model(new) and next(sizes) == next(sizes)


def remove_network(bundle: BundleFolder, name: str) -> None:
    """Deletes a network that has its own weights, and what was measured of it."""
    with updating(bundle) as (writer, manifest):
        names = [str(network) for network in manifest.networks if network.has_own_weights]
        if name not in names:
            raise ValueError(
                f"The networks that can be removed from {bundle.folder} are {names}. "
                f"Received: variant={name!r}"
            )
        calibration = recover_calibration(BundleFolder(bundle.folder, manifest))
        rest = calibration.only(lambda network: network.name != name)
        writer.commit(with_calibration(writer, manifest.without(lambda x: x.name == name), rest))


def with_survivors(
    writer: Writer,
    new: Manifest,
    former: BundleFolder | None,
    *,
    copied: bool,
    networks: bool = True,
) -> Manifest:
    """`new`, whose files are in the folder, plus what still holds of `former`, its `intact_part`.

    `copied` says that `new` is another bundle's. Without `networks`, only lessons and measurements
    stay. A warning names whatever is replaced or goes.
    """
    writer.history = replace(writer.history, source=None)
    folder, new = writer.folder, with_lessons_of(writer, new, former, mirror=copied)
    if former is None:
        return new
    old, calibrated = former.manifest, any(map(former.has, MEASUREMENT_ROLES))
    own = [network for network in old.networks if network.has_own_weights]
    if not old.same_model(new):
        lost = [f"the network {x}" for x in own if not _is_in(x, old, new)]
        if former.has(classes := old.model.classes_role) and classes not in new.files:
            lost.append("the features of its classes")
        if lost := lost + ["the calibration"] * calibrated:
            logger.warning(
                "%s held another model or precision, so it loses %s", folder, " and ".join(lost)
            )
        return new
    taken = {network.role for network in new.networks}
    kept = [x for x in own if networks and x.role not in taken and former.has(x.role)]
    for network in own:
        if network in kept:
            logger.info("%s keeps its network %s", folder, network)
        elif not _is_in(network, old, new):
            logger.warning("%s loses its network %s", folder, network)
    if former.has("onnx") and "onnx" not in new.files:
        logger.warning("%s loses its files for onnx, which was not asked for", folder)
    files = {
        role: file
        for network in kept
        for role, file in old.files_of(network).items()
        if "onnx" in new.files or not role.endswith(("-onnx", "-onnx-weights"))
    }
    if former.has(classes := old.model.classes_role) and classes not in new.files:
        files[classes] = old.files[classes]
    merged = new.plus(kept, files)
    return _with_measurements(writer, merged, former, kept) if calibrated else merged


def with_borrowed_figures(writer: Writer, new: Manifest, source: BundleFolder) -> Manifest:
    """For another precision: the levels of `source` rank as they did, but count as unmeasured."""
    levels = recover_calibration(source).only(new.networks.__contains__).levels
    if not any(level.network.has_own_weights and level.quality.images for level in levels):
        return new
    found = replace(default_calibration(new.networks), levels=borrowed_levels(levels))
    return with_calibration(writer, new, found)


def intact_part(folder: Path) -> BundleFolder | None:
    """The bundle in `folder`, if there is one, less each damaged file of trained work."""
    try:
        bundle = BundleFolder.open(folder)
    except BundleError as error:
        if found := sorted(path.name for each in _WORK_FILES for path in folder.glob(each)):
            cause = error if (folder / MANIFEST).exists() else f"{folder} has no {MANIFEST}"
            logger.warning("%s. These files are no longer used: %s", cause, ", ".join(found))
        return None
    return without_damaged(bundle)


def without_damaged(bundle: BundleFolder) -> BundleFolder:
    """`bundle`, less each damaged file of trained work."""
    manifest = bundle.manifest
    work = [*filter(bundle.has, (*MEASUREMENT_ROLES, TABLES_ROLE))]
    work += [role for x in manifest.networks if x.has_own_weights for role in manifest.files_of(x)]
    work += [role for role in manifest.files if kind_of_role(role) in (*TAUGHT, "classes")]
    files = dict(manifest.files)
    for role in dict.fromkeys(work):
        if problem := bundle.problem(role):
            logger.warning("%s, so that file goes", problem)
            for needing in (role, role.removesuffix("-weights"), f"{role}-weights"):
                files.pop(needing, None)
    return BundleFolder(bundle.folder, replace(manifest, files=files))


def _is_in(network: Network, old: Manifest, new: Manifest) -> bool:
    """Whether `new` has the same network, if only for another precision."""
    roles = [role for role in old.files_of(network) if role == network.role or is_cloud_role(role)]
    return network in new.networks and any(new.files.get(r) == old.files[r] for r in roles)


def _is_calibrated(calibration: Calibration) -> bool:
    """Adding or distilling a network measures levels too. Only `calibrate` measures codecs."""
    return any(route.quality.images for route in calibration.routes)


def _with_measurements(
    writer: Writer, new: Manifest, former: BundleFolder, kept: list[Network]
) -> Manifest:
    """The former calibration stays unless `new` brings one. Each network keeps its own figures."""
    old = former.manifest
    theirs = read_calibration(former).only(
        lambda x: not x.has_own_weights or x in kept or _is_in(x, old, new)
    )
    ours = read_calibration(BundleFolder(writer.folder, new))
    brought = any(role in new.files for role in MEASUREMENT_ROLES)
    if brought and (_is_calibrated(ours) or not _is_calibrated(theirs)):
        if not kept:
            if theirs.routes != ours.routes and _is_calibrated(theirs):
                logger.warning("The former calibration of %s is replaced", writer.folder)
            return new
        logger.warning("The former calibration of %s is replaced", writer.folder)
        base, other, moved = ours, theirs, kept
    else:
        base, other = theirs, ours
        moved = [x for x in new.networks if x.has_own_weights and x not in kept and brought]
    levels = [level for level in other.levels if level.network in moved]
    cascades = [x for x in other.cascades if x.first.network in moved]
    merged = base.only(lambda network: network not in moved).plus(levels, cascades)
    return with_calibration(writer, new, merged)
