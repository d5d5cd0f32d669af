"""One of a bundle's networks, or any model, as a portable TFLite file."""

import logging
from pathlib import Path

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.files import check_output_file
from keras_janus.core.network import Network
from keras_janus.core.plan import level_for_cost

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
    if isinstance(source, str):
        if variant:
            raise ValueError(f"--variant names one of a bundle's networks. Received: {source}")
        given = Path(source)
        check_output_file(
            "--out", out, [given, *given.glob("*.json"), *given.glob("*.safetensors")]
        )
    else:
        check_output_file("--out", out, source.paths)
        if source.lessons.lessons:
            logger.warning(
                "The file holds no lessons. `teach --copy-to` and `finetune` make a model of them"
            )
        network = _network(source, variant or "exported")
        if cost is not None and variant is None and point is None:
            network = _network_for_cost(source, cost)
        if network.name:
            return _write_variant(source, network, out, cost, alpha, point, quantize)
    from keras_janus.export.bundles import load_model
    from keras_janus.export.checks import check_pruning
    from keras_janus.export.portable_file import export_portable
    from keras_janus.models.splitting import as_vit, prune, split

    vit = as_vit(load_model(source if isinstance(source, str) else str(source.folder)))
    pruned = prune(vit, alpha, cost=cost)
    edge, _ = split(pruned, vit.geometry.edge_only if point is None else point)
    check_pruning(vit, pruned.schedule)
    return export_portable(edge, out, quantize)


def _network(bundle: BundleFolder, name: str) -> Network:
    networks = {str(network): network for network in bundle.manifest.networks}
    if name not in networks:
        raise ValueError(f"`variant` must be in {list(networks)}. Received: variant={name!r}")
    return networks[name]


def _network_for_cost(bundle: BundleFolder, cost: float) -> Network:
    """The one that a client runs at this cost, of those whose Keras weights the bundle has."""
    own, *others = read_calibration(bundle).levels
    levels = [own, *(level for level in others if bundle.has(level.network.keras_role))]
    network = level_for_cost(levels, cost).network
    if network.name:
        logger.info("At cost %g the bundle runs %s, so the file holds that network", cost, network)
    return network


def _write_variant(
    bundle: BundleFolder,
    network: Network,
    out: Path,
    cost: float | None,
    alpha: float | None,
    point: int | None,
    quantize: str | None,
) -> Path:
    if point is not None or alpha is not None:
        raise ValueError(
            f"Only the exported model can be cut or follow alpha. Received: variant={network}, "
            f"point={point}, alpha={alpha}"
        )
    schedule = network.schedule
    if cost is not None:
        own = [x for x in read_calibration(bundle).levels if x.network == network]
        best = min((x for x in own if x.cost <= cost), key=lambda x: x.quality.loss, default=None)
        if not (found := best.schedule if best else network.schedule_for(cost)):
            raise ValueError(f"{network} cannot be made that cheap. Received: cost={cost}")
        schedule = found
    bundle.require(network.keras_role)
    from keras_janus.export.checks import check_pruning
    from keras_janus.export.metadata import asking
    from keras_janus.export.networks import keras_model
    from keras_janus.export.portable_file import export_portable
    from keras_janus.models.classifier import Classifier
    from keras_janus.models.splitting import prune

    manifest, model = bundle.manifest, keras_model(bundle, network)
    told = asking(manifest.model_hash, manifest.preprocessing)
    told |= {"cost": network.cost(schedule), "labels": manifest.labels or model.labels}
    if isinstance(model, Classifier):
        return export_portable(model, out, quantize, **told)
    check_pruning(model, schedule)
    return export_portable(prune(model, schedule=schedule), out, quantize, **told)
