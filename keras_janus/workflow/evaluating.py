"""Setting an evaluation up, and writing its files."""

import logging
from collections.abc import Sequence
from pathlib import Path

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.photos import read_photos
from keras_janus.core.files import check_output_file
from keras_janus.core.plan import level_for_cost
from keras_janus.datasets.image_lists import labelled_entries, list_images
from keras_janus.edge import notices
from keras_janus.edge.device import Device
from keras_janus.edge.model import Model
from keras_janus.measuring.bench import Bench
from keras_janus.measuring.evaluate import evaluate
from keras_janus.measuring.predictions import write_predictions
from keras_janus.planning.options import Rules
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.profiles import edge_engine

logger = logging.getLogger("keras_janus")


def evaluate_bundle(
    bundle: BundleFolder,
    images: Path,
    costs: Sequence[float],
    mean_costs: Sequence[float],
    engine_options: tuple[str, int | None, Sequence[str]],
    *,
    columns: tuple[str | None, str | None],
    unknown: Path | None,
    known_share: float | None,
    predictions: Path | None,
    report: Path | None,
) -> list[dict[str, object]]:
    """As `Bundle.evaluate`. All that can be refused is, before the work starts."""
    plain = Model(bundle, Rules(cost=min(costs, default=None)), known_share)
    bundle, manifest, levels = plain.bundle, plain.heads.manifest, plain.calibration.levels
    if costs or mean_costs:
        levels = tuple(level_for_cost(levels, cost) for cost in costs)
    models = {cost: Model(bundle, Rules(mean_cost=cost), known_share) for cost in mean_costs}
    for model in models.values():
        model.networks_alone()  # Raises for a mean cost that no level is cheap enough for.
    if predictions and not manifest.task.has_classes:
        raise ValueError(
            f"--predictions needs a classifier, and {bundle.folder} holds an embedding model. "
            "`keras-janus classify --json` prints its vectors."
        )
    if report:  # A device lacks Matplotlib, and should learn so before the work.
        from keras_janus.measuring.report import write_report
    record = read_photos(bundle, manifest.networks)
    chosen, truths = labelled_entries(images, manifest, *columns, "evaluating", record)
    if unknown and (cause := notices.no_unknown(bundle.folder, plain.heads)):
        raise ValueError(cause)
    strangers = list_images(unknown, file_column=columns[0], label_column="none") if unknown else []
    inputs = [images, *bundle.paths, *(entry.path for entry in (*chosen.photos, *strangers))]
    inputs += [unknown] if unknown else []
    for flag, path in (("--predictions", predictions), ("--report", report)):
        if path:
            check_output_file(flag, path, inputs)
            path.parent.mkdir(parents=True, exist_ok=True)
    if predictions and report and _same_file(predictions, report):
        raise ValueError(f"--predictions and --report need a file each. Received twice: {report}")

    engine, profile = edge_engine(bundle, *engine_options, rough=True)
    devices = {cost: Device(model, engine, profile, None) for cost, model in models.items()}
    for cost, device in devices.items():
        notices.warn_of_cascade(bundle.folder, models[cost].calibration, device.strategy)
    bench = Bench(bundle.manifest, EnginePool(engine), plain.heads, plain.known_share)
    found = evaluate(bench, levels, chosen.photos, truths, devices)
    if strangers:
        found = found.beside(evaluate(bench, levels, strangers, [None] * len(strangers), devices))
    if predictions:
        write_predictions(predictions, found)
        logger.info("Wrote %s", predictions)
    if report:
        write_report(report, bundle.folder.resolve().name, found)
        logger.info("Wrote %s", report)
    return found.rows()


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()
