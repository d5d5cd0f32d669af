"""Adding distilled levels to a bundle."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from keras_janus.bundle.calibration import distilled_levels, read_accuracy, with_accuracy
from keras_janus.bundle.families import variant_schedule
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import Manifest, Variant
from keras_janus.bundle.writing import Writer, updating
from keras_janus.core.defaults import least_cost, schedule_for_cost
from keras_janus.core.heap import trim_heap
from keras_janus.core.plan import Plan
from keras_janus.core.progress import track
from keras_janus.core.quality import Level, Quality
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.data_set import DataSet
from keras_janus.datasets.image_lists import Sample
from keras_janus.export.bundles import load_model, store_stages
from keras_janus.measuring.levels import measure_levels, quality_of, score
from keras_janus.measuring.measure import Bench
from keras_janus.runtime.registry import (
    DEFAULT_RUNTIME,
    RUNTIMES,
    usable_runtimes,
)
from keras_janus.training.distill import start
from keras_janus.training.features import training_fingerprints
from keras_janus.training.students import train_students
from keras_janus.training.trainer import require_tensorflow
from keras_janus.vit.model import ViT

logger = logging.getLogger("keras_janus")

_WRITING = 300  # Writing the files takes as long as the model does for this many images.


@dataclass(frozen=True)
class Verdict:
    """A trained level, and the best that the bundle could do at its cost, on the same images."""

    level: Level
    rival: Quality

    @property
    def kept(self) -> bool:
        return self.level.quality.loss < self.rival.loss


def distill_bundle(
    bundle: Bundle,
    data: DataSet,
    costs: Sequence[float],
    minutes: float,
    started: float,
    milder: Sequence[float] = (),
) -> tuple[Bundle, list[Verdict]]:
    """Trains a level for each cost. Those that are kept replace the bundle's distilled levels.

    The costliest student is also tried with less merging, at each of the `milder` costs.
    """
    require_tensorflow("distill")
    model, costs = load_model(str(bundle.folder)), sorted(set(costs), reverse=True)
    with start(model, data, model.photo_record, costs, minutes, started) as begun:
        run, photos, held = begun.run, begun.photos, begun.held_out
        samples = [Sample("", pixels) for pixels in held.read(range(len(held)))[1]]
        afterwards = _WRITING + len(samples) * (5 + 4 * sum([*costs, *milder]))
        students = train_students(model, photos, costs, run, afterwards)
        del model
        _free_memory()
        with updating(bundle) as (writer, manifest):
            former = Bundle(bundle.folder, manifest)
            trial = Bundle(bundle.folder, _with_students(writer, former, students))
            wanted = [(student.schedule, _name(student)) for student in students]
            first = wanted[0][1]
            schedules = (variant_schedule(trial.manifest, first, cost) for cost in milder)
            wanted = [*((schedule, first) for schedule in schedules if schedule), *wanted]
            del students
            levels = measure_levels(_bench(trial), samples, list(dict.fromkeys(wanted)), track)
            verdicts = list(map(Verdict, levels, _rivals(former, samples, levels)))
            if kept := [verdict.level for verdict in verdicts if verdict.kept]:
                seen = training_fingerprints(photos)
                bundle = writer.commit(_with_levels(writer, former, trial.manifest, kept, seen))
        run.discard()
    return bundle, verdicts


def _name(student: ViT) -> str:
    return "distilled-{}x{}".format(*student.image_shape[-3:-1])


def _free_memory() -> None:
    """Models and engines are in cycles, and each holds a copy of the weights."""
    gc.collect()
    trim_heap()


def _bench(bundle: Bundle) -> Bench:
    _free_memory()
    return Bench.for_batches(bundle, DEFAULT_RUNTIME)


def _with_students(writer: Writer, bundle: Bundle, students: Sequence[ViT]) -> Manifest:
    """The manifest whose distilled variants are `students`, with a file for each runtime."""
    manifest = bundle.manifest
    models: dict[str | None, ViT] = {_name(student): student for student in students}
    stale = {role for runtime in RUNTIMES.values() for role in runtime.distilled_roles}
    files = {role: file for role, file in manifest.files.items() if role not in stale}
    for name in usable_runtimes(bundle):
        files |= store_stages(writer, name, models, manifest.quantize)
    variants = {name: x for name, x in manifest.variants.items() if not x.distilled}
    variants |= {_name(x): Variant(x.image_shape, x.geometry, True) for x in students}
    return replace(manifest, files=files, variants=variants)


def _with_levels(
    writer: Writer, former: Bundle, manifest: Manifest, kept: Sequence[Level], seen: frozenset[int]
) -> Manifest:
    accuracy, replaced = read_accuracy(former), distilled_levels(former)
    if replaced:
        costs = ", ".join(f"{level.cost:.2f}" for level in replaced)
        logger.info("The new levels replace the earlier distilled ones, of cost %s", costs)
    own, *others = (level for level in accuracy.levels if level not in replaced)
    levels = (own, *sorted([*others, *kept], key=lambda level: -level.cost))
    used = {level.variant for level in kept}
    variants = {k: x for k, x in manifest.variants.items() if k in used or not x.distilled}
    manifest = replace(manifest, variants=variants)
    return with_accuracy(writer, manifest, replace(accuracy, levels=levels, trained_on=seen))


def _rivals(bundle: Bundle, samples: Sequence[Sample], levels: Sequence[Level]) -> list[Quality]:
    """For each level, the best of the bundle's resolutions and distilled levels at its cost."""
    bench, earlier = _bench(bundle), distilled_levels(bundle)
    sizes = [None, *(name for name, x in bundle.manifest.variants.items() if not x.distilled)]
    groups = [
        [_untrained(bench, size, level.cost) for size in sizes]
        + [bench.on_edge(x.schedule, x.variant) for x in earlier if x.cost < level.cost + 0.01]
        for level in levels
    ]
    plans = [plan for group in groups for plan in group]
    rows = bench.map(lambda x: score(bench, x, plans), samples, track, "Measuring untrained levels")
    scores = dict(zip(plans, zip(*rows, strict=True), strict=True))
    qualities = ([quality_of(bench, scores[plan]) for plan in group] for group in groups)
    return [group[np.argmin([quality.loss for quality in group])] for group in qualities]


def _untrained(bench: Bench, variant: str | None, cost: float) -> Plan:
    geometry = bench.manifest.geometry_of(variant)
    share = cost / bench.manifest.cost(Schedule([0] * geometry.num_layers), variant)
    schedule = schedule_for_cost(geometry, min(max(share, least_cost(geometry)), 1))
    return bench.on_edge(schedule, variant)
