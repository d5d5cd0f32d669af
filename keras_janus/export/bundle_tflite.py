"""One of a bundle's networks, or any model, as a portable TFLite file.

What needs TensorFlow is imported only once the arguments have passed, since it takes seconds.
"""

import logging
from pathlib import Path
from typing import Any

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.files import check_output_file
from keras_janus.core.network import Network
from keras_janus.core.plan import Calibration, Level, level_for_cost
from keras_janus.teaching.heads import Heads
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")


def write_portable(
    source: BundleFolder | str,
    out: Path,
    variant: str | None,
    cost: float | None,
    alpha: float | None,
    point: int | None,
    quantize: str | None,
) -> Path:
    """As `Bundle.write_tflite`. A `source` that is no bundle is what `load_model` takes."""
    if cost is not None and alpha is not None:
        raise ValueError(f"Give only one of --cost and --alpha. Received: {cost} and {alpha}")
    if isinstance(source, BundleFolder):
        check_output_file("--out", out, source.paths)
        heads = read_heads(source)
        calibration = heads.calibration(read_calibration(source))
        level = _level(source, heads, calibration, variant, cost, alpha, point)
        cascade = calibration.default
        margin = cascade.threshold if cascade and cascade.first.key == level.key else None
        return _write_level(source, heads, level, margin, point, out, quantize)
    if variant:
        raise ValueError(f"--variant names one of a bundle's networks. Received: {source}")
    given = Path(source)
    check_output_file("--out", out, [given, *given.glob("*.json"), *given.glob("*.safetensors")])
    from keras_janus.export.bundles import load_model
    from keras_janus.export.tflite import export_portable
    from keras_janus.models.variants import as_vit, prune

    vit = as_vit(load_model(source))
    return export_portable(vit, out, quantize, None, point, prune(vit, alpha, cost=cost).schedule)


def _level(
    bundle: BundleFolder,
    heads: Heads,
    calibration: Calibration,
    variant: str | None,
    cost: float | None,
    alpha: float | None,
    point: int | None,
) -> Level:
    """The network and the schedule that the arguments ask for, with what was measured of them."""
    levels = calibration.levels
    if calibration.default and (variant, cost, alpha, point) == (None, None, None, None):
        first = calibration.default.first
        logger.info(
            "The file holds %s, which answers first in this bundle. "
            "For the large model, give --variant exported",
            first.network,
        )
        return first
    if cost is not None and variant is None and point is None:
        writable = (x for x in levels[1:] if bundle.has(x.network.keras_role))
        level = level_for_cost([levels[0], *writable], cost)
        if level.network.name:
            logger.info("At cost %g the bundle runs %s, so the file holds it", cost, level.network)
        return level
    network = _network(bundle, heads, variant or "exported")
    own = [level for level in levels if level.network == network]
    if network.name is None:
        schedule = resolve_schedule(network.exported, alpha, None, network.schedule, cost)
    elif point is not None or alpha is not None:
        raise ValueError(
            f"Only the exported model can be cut or follow alpha. Received: variant={network}, "
            f"point={point}, alpha={alpha}"
        )
    elif cost is None:
        schedule = network.schedule
    elif within := [level for level in own if level.cost <= cost]:
        return min(within, key=lambda level: level.quality.loss)
    elif found := network.schedule_for(cost):
        schedule = found
    else:
        raise ValueError(f"{network} cannot be made that cheap. Received: cost={cost}")
    return next((x for x in own if x.schedule == schedule), Level.unmeasured(network, schedule))


def _network(bundle: BundleFolder, heads: Heads, name: str) -> Network:
    if not (network := bundle.manifest.named(name)):
        names = list(map(str, bundle.manifest.networks))
        raise ValueError(f"`variant` must be in {names}. Received: variant={name!r}")
    if heads.may_answer(network):
        return network
    cause = "The lessons' pictures are only where they were taught: write the file there"
    if network == bundle.manifest.frozen:
        cause = (
            f"This one has no classes yet: keras-janus teach {bundle.folder} --unlabelled PHOTOS"
        )
    elif not bundle.can_learn(network):
        cause = (
            "This one lacks the features of the model's own classes: "
            f"keras-janus teach {bundle.folder} --known PHOTOS"
        )
    raise ValueError(f"No network answers without the lessons. {cause}. Received: variant={name!r}")


def _write_level(
    bundle: BundleFolder,
    heads: Heads,
    level: Level,
    margin: float | None,
    point: int | None,
    out: Path,
    quantize: str | None,
) -> Path:
    """Under the `margin`, if there is one, the bundle's cascade would ask its large model."""
    manifest, network = bundle.manifest, level.network
    bundle.require(network.keras_role)
    from keras_janus.export.metadata import asking
    from keras_janus.export.networks import keras_model
    from keras_janus.export.portable_answers import TaughtHead
    from keras_janus.export.tflite import export_portable

    model, head, told = keras_model(bundle, network), None, dict[str, Any]()
    if network.name:
        told = asking(manifest.model_hash, manifest.preprocessing)
        labels = manifest.labels or model.labels
        told |= {"variant": network.name, "cost": level.cost, "labels": labels}
    if margin is not None:
        told["margin"] = margin
    frozen = network == manifest.frozen
    if heads.taught or frozen:
        kind, own_classes = heads.manifest.output_kind, 0 if frozen else len(manifest.classes)
        # An edge half tells them too, since they are what its server answers with.
        told |= {"labels": heads.manifest.labels, "output_kind": kind}
        head = TaughtHead(heads.by_role[network.role], kind, own_classes, heads.threshold(level))
    return export_portable(model, out, quantize, head, point, level.schedule, **told)
