"""What a bundle is, as plain data."""

from typing import Any

from keras_janus.bundle.calibration import read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import BundleError, Manifest
from keras_janus.core.quality import Level


def describe(bundle: Bundle) -> dict[str, Any]:
    """Checks every file too. `levels` is empty if the file of measurements cannot be read."""
    manifest = bundle.manifest
    files = [_file(bundle, role) for role in manifest.files]
    try:
        levels = read_accuracy(bundle).levels
    except BundleError:
        if not any(file["problem"] for file in files):
            raise
        levels = ()
    return {
        "format_version": manifest.version,
        "model_hash": manifest.model_hash,
        "architecture": manifest.architecture,
        "num_tokens": manifest.geometry.num_tokens,
        "image_shape": list(manifest.image_shape),
        "preprocessing": manifest.preprocessing.get_config(),
        "output_kind": manifest.output_kind,
        "num_outputs": manifest.num_outputs,
        "labels": manifest.labels and list(manifest.labels),
        "quantize": manifest.quantize,
        "device_copy": not bundle.has("cloud"),
        "levels": [_level(level, manifest) for level in levels],
        "files": files,
    }


def _level(level: Level, manifest: Manifest) -> dict[str, Any]:
    variant = manifest.variants[level.variant] if level.variant else None
    quality = level.quality
    return {
        "cost": level.cost,
        "image_shape": list((variant or manifest).image_shape),
        "distilled": bool(variant and variant.distilled),
        "schedule": level.schedule.get_config(),
        "agreement": quality.agreement if quality.known else None,
        "agreement_at_least": quality.at_least if quality.known else None,
        "top1": level.top1,
        "images": quality.images,
    }


def _file(bundle: Bundle, role: str) -> dict[str, Any]:
    entry = {"role": role, "name": bundle.manifest.files[role].name}
    try:
        return {**entry, "bytes": bundle.file(role).stat().st_size, "problem": None}
    except BundleError as error:
        return {**entry, "bytes": None, "problem": str(error)}
