"""Writing a model over another without losing what took minutes to train or to measure."""

import logging
from dataclasses import replace

from keras_janus.bundle.calibration import (
    MEASUREMENT_ROLES,
    is_calibrated,
    read_calibration,
    recover_calibration,
    with_calibration,
)
from keras_janus.bundle.folder import MANIFEST, BundleFolder
from keras_janus.bundle.manifest import (
    BundleError,
    Manifest,
    StoredFile,
    is_cloud_role,
    kind_of_role,
)
from keras_janus.bundle.writing import Writer, updating
from keras_janus.core.network import Network

logger = logging.getLogger("keras_janus")

_WORK_KINDS = ("distilled", "network", "keras", "classes", *MEASUREMENT_ROLES)


def remove_network(bundle: BundleFolder, name: str) -> None:
    """Deletes a network that has its own weights, and what was measured of it."""
    with updating(bundle) as (writer, manifest):
        if not ((gone := manifest.named(name)) and gone.has_own_weights):
            names = [str(network) for network in manifest.networks if network.has_own_weights]
            raise ValueError(
                f"The networks that can be removed from {bundle.folder} are {names}. "
                f"Received: variant={name!r}"
            )
        calibration = recover_calibration(BundleFolder(bundle.folder, manifest))
        rest = calibration.only(lambda network: network != gone)
        writer.commit(with_calibration(writer, manifest.without(lambda x: x == gone), rest))


def intact_work(writer: Writer) -> BundleFolder | None:
    """The bundle that the folder holds, less each damaged file of trained or measured work."""
    if (held := writer.held) is None:
        patterns = (f"{kind}-*{'[0-9a-f]' * 12}.*" for kind in _WORK_KINDS)
        if names := sorted(path.name for each in patterns for path in writer.folder.glob(each)):
            logger.warning(
                "%s has no intact %s, so these files are no longer used: %s",
                *(writer.folder, MANIFEST, ", ".join(names)),
            )
        return None
    damaged = set[str]()
    for role in held.manifest.files:
        if kind_of_role(role) in _WORK_KINDS and (problem := held.problem(role)):
            logger.warning("%s, so that file goes", problem)
            damaged |= {role, role.removesuffix("-weights"), f"{role}-weights"}
    for network in held.manifest.networks:
        if network.role in damaged and not held.has(network.keras_role):
            logger.warning("%s loses its network %s", writer.folder, network)
    return replace(held, manifest=held.manifest.only_files(lambda role: role not in damaged))


def lost_work(held: BundleFolder | None, new: BundleFolder, staying: list[Network]) -> list[str]:
    """What `held` loses to `new`, if of its networks only those `staying` are kept."""
    if held is None:
        return []
    old = held.manifest
    trained = [x for x in old.networks if x.has_own_weights and held.has(x.role)]
    lost = [x for x in trained if x not in staying and not _is_in(x, old, new.manifest)]
    names = [f"the network {network}" for network in lost]
    if is_calibrated(held) and not old.same_model(new.manifest):
        return [*names, "its calibration"]
    if is_calibrated(held) and is_calibrated(new) and _own_figures(held) != _own_figures(new):
        return [*names, "its calibration"]
    return names


def allow_loss(held: BundleFolder | None, lost: list[str], *, allowed: bool) -> None:
    """Raises if anything is `lost`, unless the user has `allowed` that."""
    if held and lost and not allowed:
        raise BundleError(
            f"{held.folder} would lose {' and '.join(lost)}. Choose another folder, or allow it "
            "with --replace (in Python, replace=True)"
        )
    if held and lost:
        logger.warning("%s loses %s", held.folder, " and ".join(lost))


def staying_networks(held: BundleFolder | None, new: Manifest) -> list[Network]:
    """Those of `held` that still suit `new`, and that it brings no replacement for."""
    if held is None or not held.manifest.same_model(new):
        return []
    taken = {network.role for network in new.networks}
    return [x for x in held.manifest.networks if x.role not in taken and held.has(x.role)]


def with_kept_work(
    writer: Writer, new: Manifest, held: BundleFolder | None, staying: list[Network]
) -> Manifest:
    """`new`, whose files are in the folder, plus the `staying` networks and what else holds."""
    if held is None or not held.manifest.same_model(new):
        return new
    old, files = held.manifest, dict[str, StoredFile]()
    for network in staying:
        logger.info("%s keeps its network %s", writer.folder, network)
        files |= old.files_of(network)
    if "onnx" not in new.files and held.has("onnx"):
        logger.warning("%s loses its files for onnx, which was not asked for", writer.folder)
        files = {role: file for role, file in files.items() if "onnx" not in role.split("-")[-2:]}
    same = [x for x in old.networks if not x.has_own_weights or _is_in(x, old, new)]
    for role in {network.classes_role for network in same} & old.files.keys() - new.files.keys():
        files[role] = old.files[role]
    merged = new.plus(staying, files)
    if not any(map(held.has, MEASUREMENT_ROLES)):
        return merged
    return _with_figures(writer, merged, held, [*same, *staying])


def _with_figures(
    writer: Writer, new: Manifest, held: BundleFolder, same: list[Network]
) -> Manifest:
    """A calibration that `new` brings goes first. Each network keeps the figures that it has."""
    brought = BundleFolder(writer.folder, new)
    first, second = read_calibration(brought), read_calibration(held).only(same.__contains__)
    if not is_calibrated(brought):
        first, second = second, first
    measured = {
        x.network for x in first.levels if x.quality.images or not x.network.has_own_weights
    }
    others = second.only(lambda x: x.has_own_weights and x not in measured)
    cascades = [x for x in second.cascades if x.first in others.levels]
    merged = first.only(measured.__contains__).plus(others.levels, cascades)
    if merged == read_calibration(brought):
        return new
    return with_calibration(writer, new, merged)


def _own_figures(bundle: BundleFolder) -> object:
    return read_calibration(bundle).only(lambda network: not network.has_own_weights)


def _is_in(network: Network, old: Manifest, new: Manifest) -> bool:
    """Whether `new` has the same network, if only at another precision."""
    roles = [role for role in old.files_of(network) if role == network.role or is_cloud_role(role)]
    return network in new.networks and any(new.files.get(r) == old.files[r] for r in roles)
