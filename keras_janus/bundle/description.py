"""What a bundle is, as plain data."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import Lessons
from keras_janus.bundle.manifest import BundleError
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Cascade, Level, Route
from keras_janus.core.quality import Quality


def describe(bundle: BundleFolder) -> dict[str, Any]:
    """Checks every file too. `levels` and `lessons` are empty if either cannot be read."""
    manifest = bundle.manifest
    with ThreadPoolExecutor() as pool:  # Hashing lets other threads run.
        files = list(pool.map(partial(_file, bundle), manifest.files))
    if any(x["problem"] for x in files) and BundleFolder.open(bundle.folder).manifest != manifest:
        raise BundleError(f"{bundle.folder} got another model while it was checked")
    try:
        levels, lessons = read_calibration(bundle).levels, bundle.lessons
    except BundleError:
        if not any(file["problem"] for file in files):
            raise
        levels, lessons = (), Lessons()
    counts = Counter(lesson.label for lesson in lessons.lessons)
    return {
        "format_version": bundle.version,
        "model_hash": manifest.model_hash,
        "architecture": manifest.architecture,
        "num_tokens": manifest.geometry.num_tokens,
        "image_shape": list(manifest.image_shape),
        "preprocessing": manifest.preprocessing.get_config(),
        "output_kind": manifest.output_kind,
        "num_outputs": manifest.num_outputs,
        "labels": manifest.labels and list(manifest.labels),
        "lessons": {label: counts[label] for label in lessons.labels},
        "teachable": bundle.can_learn(manifest.model),
        "quantize": manifest.quantize,
        "device_copy": not bundle.has("cloud"),
        "networks": [_network(network) for network in manifest.networks],
        "levels": [describe_level(level) for level in levels],
        "files": files,
    }


def describe_level(level: Level) -> dict[str, Any]:
    network, quality = level.network, level.quality
    return {
        "cost": level.cost,
        "variant": network.name,
        "image_shape": list(network.image_shape),
        "distilled": network.origin in (Origin.DISTILLED, Origin.STUDENT),
        "schedule": level.schedule.get_config(),
        **_figures(quality),
        "top1": level.top1,
    }


def describe_cascade(cascade: Cascade) -> dict[str, Any]:
    return {
        "cost": cascade.mean_cost,
        "variant": cascade.first.network.name,
        "first_cost": cascade.first.cost,
        "threshold": cascade.threshold,
        "second_cost": cascade.second.cost,
        "second_share": cascade.share,
        "agreement": cascade.agreement,
        "top1": cascade.top1,
    }


def describe_route(route: Route) -> dict[str, Any]:
    return {
        "codec": route.codec,
        "point": route.point,
        "bytes": route.size,
        **_figures(route.quality),
    }


def _figures(quality: Quality) -> dict[str, Any]:
    """A prior is not shown."""
    return {
        "agreement": quality.agreement if quality.known else None,
        "agreement_at_least": quality.at_least if quality.known else None,
        "images": quality.images if quality.known else 0,
    }


def _network(network: Network) -> dict[str, Any]:
    return {
        "variant": network.name,
        "origin": network.origin.value,
        "source": network.source,
        "cost": network.own_cost,
        "image_shape": list(network.image_shape),
        "preprocessing": network.preprocessing.get_config(),
    }


def _file(bundle: BundleFolder, role: str) -> dict[str, Any]:
    entry = {"role": role, "name": bundle.manifest.files[role].name}
    try:
        return {**entry, "bytes": bundle.file(role).stat().st_size, "problem": None}
    except BundleError as error:
        return {**entry, "bytes": None, "problem": str(error)}
