"""What `Bundle`'s measuring methods do: check the arguments, read the inputs, write the files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.photos import read_photos
from keras_janus.core.files import check_output_file, write_atomically
from keras_janus.core.plan import level_for_cost
from keras_janus.datasets.image_lists import labelled_entries, list_images
from keras_janus.edge import notices
from keras_janus.edge.device import Device
from keras_janus.edge.model import Model
from keras_janus.measuring.evaluate import evaluate
from keras_janus.measuring.evaluator import Evaluator
from keras_janus.planning.options import Rules
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.profiles import edge_engine

logger = logging.getLogger("keras_janus")


def evaluate_bundle(
    bundle: BundleFolder,
    images: Path,
    *,
    costs: Sequence[float],
    mean_costs: Sequence[float],
    unknown: Path | None,
    known_share: float | None,
    predictions: Path | None,
    report: Path | None,
    file_column: str | None,
    label_column: str | None,
    runtime: str,
    providers: Sequence[str],
    threads: int | None,
) -> list[dict[str, Any]]:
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
        from keras_janus.simulation.reports import evaluation_page
    record, columns = read_photos(bundle, manifest.networks), (file_column, label_column)
    chosen, truths = labelled_entries(images, manifest, *columns, "evaluating", record)
    if unknown and (cause := notices.no_unknown(bundle.folder, plain.heads)):
        raise ValueError(cause)
    others = list_images(unknown, file_column=file_column, label_column="none") if unknown else []
    photos = [entry.path for entry in (*chosen.photos, *others)]
    _check_outputs(predictions, report, [images, unknown or images, *bundle.paths, *photos])

    engine, profile = edge_engine(bundle, runtime, threads, providers, rough=True)
    devices = {cost: Device(model, engine, profile, None) for cost, model in models.items()}
    for cost, device in devices.items():
        notices.warn_of_cascade(bundle.folder, models[cost].calibration, device.strategy)
    evaluator = Evaluator(bundle.manifest, EnginePool(engine), plain.heads, plain.known_share)
    found = evaluate(evaluator, levels, chosen.photos, truths, devices)
    if others:
        found = found.beside(evaluate(evaluator, levels, others, [None] * len(others), devices))
    if predictions:
        write_atomically(predictions, found.as_csv())
        logger.info("Wrote %s", predictions)
    if report:
        write_atomically(report, evaluation_page(bundle.folder.resolve().name, found))
        logger.info("Wrote %s", report)
    return found.rows()


def _check_outputs(predictions: Path | None, report: Path | None, inputs: list[Path]) -> None:
    for flag, path in (("--predictions", predictions), ("--report", report)):
        if path:
            check_output_file(flag, path, inputs)
            path.parent.mkdir(parents=True, exist_ok=True)
    if predictions and report:
        linked = predictions.exists() and report.exists() and predictions.samefile(report)
        if linked or predictions.resolve() == report.resolve():
            raise ValueError(
                f"--predictions and --report need a file each. Received twice: {report}"
            )
