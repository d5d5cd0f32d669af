"""What `Bundle`'s measuring methods do: check the arguments, read the inputs, write the files."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core import checks
from keras_janus.core.clock import check_deadline
from keras_janus.core.files import check_output_file, write_atomically
from keras_janus.core.plan import level_for_cost
from keras_janus.core.profile import Profile
from keras_janus.datasets.samples import (
    Columns,
    Sample,
    labelled_entries,
    list_images,
    load_samples,
)
from keras_janus.datasets.selection import spread_evenly
from keras_janus.edge import notices
from keras_janus.edge.client import Client
from keras_janus.edge.device import Device, Model
from keras_janus.edge.options import Rules
from keras_janus.edge.strategy import Strategy
from keras_janus.evaluation.comparison import Assumptions, Comparison
from keras_janus.evaluation.evaluator import Evaluator, evaluate
from keras_janus.evaluation.simulator import Forecast, forecast
from keras_janus.evaluation.trace import (
    DEFAULT_RTT_MS,
    MAX_MBPS,
    Trace,
    TraceFile,
    pings_beside,
    read_trace,
)
from keras_janus.evaluation.trace_units import Units
from keras_janus.media.images import ImageError
from keras_janus.runtime import profiler, profiles, registry
from keras_janus.runtime.pool import WorkerPool
from keras_janus.runtime.profiles import edge_engine
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_SMALL_FRAMES, _LARGE_FRAMES = 21, 5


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
    columns: Columns,
    runtime: str,
    providers: Sequence[str],
    threads: int | None,
) -> list[dict[str, Any]]:
    """As `Bundle.evaluate`. All that can be refused is, before the work starts."""
    plain = Model(bundle, Rules(cost=min(costs, default=None)), known_share)
    bundle, manifest, levels = plain.bundle, plain.heads.manifest, plain.calibration.levels
    if costs or mean_costs:
        levels = tuple(level_for_cost(levels, cost) for cost in costs)
    models = _cascades(plain, mean_costs, known_share)
    if predictions and not manifest.task.has_classes:
        raise ValueError(
            f"--predictions needs a classifier, and {bundle.folder} holds an embedding model. "
            "`keras-janus classify --json` prints its vectors."
        )
    if report:  # A device lacks Matplotlib, and should learn so before the work.
        from keras_janus.evaluation.reports import evaluation_page
    record = bundle.photo_record(manifest.networks)
    chosen, truths = labelled_entries(images, manifest, *columns, "evaluating", record)
    if unknown and (cause := notices.no_unknown(bundle, plain.heads)):
        raise ValueError(cause)
    others = list_images(unknown, file_column=columns[0], label_column="none") if unknown else []
    photos = [entry.path for entry in (*chosen.photos, *others)]
    _check_outputs(predictions, report, [images, unknown or images, *bundle.paths, *photos])

    engine, profile = edge_engine(bundle, runtime, threads, providers, rough=True)
    devices = {cost: Device(model, engine, profile, None) for cost, model in models.items()}
    for cost, device in devices.items():
        notices.warn_of_cascade(bundle.folder, models[cost].calibration, device.strategy)
    evaluator = Evaluator(bundle.manifest, WorkerPool(engine), plain.heads, plain.known_share)
    found = evaluate(evaluator, levels, chosen.photos, truths, devices)
    if others:
        found.add_refusals(evaluate(evaluator, levels, others, [None] * len(others), devices))
    if predictions:
        write_atomically(predictions, found.as_csv())
        logger.info("Wrote %s", predictions)
    if report:
        write_atomically(report, evaluation_page(bundle.folder.resolve().name, found))
        logger.info("Wrote %s", report)
    return found.rows()


def _cascades(
    plain: Model, mean_costs: Sequence[float], known_share: float | None
) -> dict[float, Model]:
    """By mean cost: those asked for, or else the bundle's default cascade."""
    models = {cost: Model(plain.bundle, Rules(mean_cost=cost), known_share) for cost in mean_costs}
    if plain.rules.own_cascade and plain.calibration.default and not mean_costs:
        models[round(plain.calibration.default.mean_cost, 3)] = plain
    for model in models.values():
        model.networks_alone()  # Raises for a mean cost that no level is cheap enough for.
    return models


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


def profile_bundle(
    bundle: BundleFolder, runtime: str, providers: Sequence[str], threads: int | None
) -> Profile:
    """Measures and keeps each runtime's profile, and returns the fastest one's."""
    manifest = bundle.manifest

    def measure(name: str) -> Profile:
        path = profiles.profile_path(manifest, name, threads, providers)
        engine = registry.open_engine(bundle, name, threads, providers)
        profiler.warm_up(engine, manifest)
        return profiles.make_profile(path, engine, manifest)

    fitted = map(measure, registry.usable_runtimes(bundle, runtime, providers))
    return min(fitted, key=lambda x: x.cumulative_ms(manifest.schedule, manifest.geometry)[-1])


def frames_a_second(
    bundle: BundleFolder, photos: Path, second_share: float, threads: int | None
) -> dict[str, float]:
    """How fast the default cascade is, from a file to its answer.

    Each network is timed alone, since taught photos would get too few second passes.
    """
    entries, frozen = list_images(photos, label_column="none"), bundle.manifest.frozen
    paths = [entries[i].path for i in spread_evenly(len(entries), _SMALL_FRAMES)]
    assert frozen is not None

    def seconds(cost: float, count: int) -> float:
        times = []
        with Client(bundle.folder, cost=cost, threads=threads) as client:
            for path in islice(cycle(paths), count):
                with suppress(ImageError):
                    started = time.perf_counter()
                    client.classify(path)
                    times.append(time.perf_counter() - started)
        return median(times)

    small, large = seconds(frozen.own_cost, _SMALL_FRAMES), seconds(1, _LARGE_FRAMES)
    return {
        "frames_a_second": 1 / (small + second_share * large),
        "model_frames_a_second": 1 / large,
    }


def plan_frame(
    bundle: BundleFolder,
    rules: Rules,
    assumptions: Assumptions,
    deadline_ms: float | None,
    mbps: float,
    rtt_ms: float,
    threads: int | None,
) -> Forecast:
    """As `Bundle.plan`. The server is taken to read every codec that this machine has."""
    deadline_ms, mbps = check_deadline(deadline_ms), _check_mbps(mbps)
    rtt_ms = checks.non_negative_number("rtt_ms", rtt_ms)
    profile = edge_engine(bundle, threads=threads, only=[None], strict=True)[1]
    edge, cloud = assumptions.machines(profile)
    codecs = [*cloud.image_codecs, *cloud.token_codecs]
    strategy = Strategy.of(read_calibration(bundle), rules, edge, cloud, codecs)
    return forecast(strategy, deadline_ms, mbps, rtt_ms, edge.stage_ms("preprocess"))


def read_links(
    traces: Sequence[Path],
    rates: Sequence[float],
    units: Units,
    rtt_ms: float | None,
    skip_unreadable: bool,
) -> list[TraceFile]:
    """The `traces`, or else a constant link for each of `rates`."""
    if bool(traces) == bool(rates):
        raise ValueError(
            "Give either --trace, or --mbps for a constant link. "
            f"Received: trace={list(map(str, traces)) or None}, mbps={rates or None}"
        )
    if rtt_ms is not None:
        checks.non_negative_number("rtt_ms", rtt_ms)
    links, rtt = [], DEFAULT_RTT_MS if rtt_ms is None else rtt_ms
    for mbps in map(_check_mbps, rates):
        understood = f"A constant link; round trip {rtt:g} ms"
        links.append(TraceFile(f"{mbps:g} Mbit/s", Trace.steady(mbps, rtt), understood))
    for path in traces:
        try:
            link = read_trace(path, units, rtt_ms)
        except ValueError as error:
            if not skip_unreadable or len(traces) == 1:
                raise
            logger.error("%s", error)
            continue
        links.append(link)
        logger.info("%s: %s", path, link.understood)
        for warning in link.warnings:
            logger.warning("%s: %s", path, warning)
    if not links:
        raise ValueError(f"None of the {len(traces)} traces could be read")
    return links


def _check_mbps(mbps: float) -> float:
    if not (checks.is_number(mbps) and 0 < mbps <= MAX_MBPS):
        raise ValueError(
            f"`mbps` must be above 0 and at most {MAX_MBPS:,.0f}. Received: mbps={mbps!r}"
        )
    return float(mbps)


def simulate_bundle(
    bundle: BundleFolder,
    links: Sequence[TraceFile],
    deadlines_ms: Sequence[float],
    assumptions: Assumptions,
    *,
    images: Path | None,
    max_images: int,
    columns: Columns,
    report: Path | None,
    traces: Sequence[Path],
    threads: int | None,
) -> list[dict[str, Any]]:
    """As `Bundle.simulate`. The report may not overwrite an image, or one of `traces`."""
    if not deadlines_ms:
        raise ValueError("A simulation needs a deadline. Received: deadline_ms=None")
    deadlines_ms = [checks.positive_number("deadline_ms", x) for x in deadlines_ms]
    max_images, manifest = checks.positive_integer("max_images", max_images), bundle.manifest
    if images is None and not assumptions.latency_only:
        raise ValueError(
            "Give --images, or --latency-only to do without accuracy. "
            "Received: images=None, latency_only=False"
        )
    if report:  # A device lacks Matplotlib, and should learn so before the work.
        from keras_janus.evaluation.reports import comparison_page

        inputs = [*traces, *filter(None, map(pings_beside, traces)), *bundle.paths]
        if images:
            videos = manifest.takes_video
            listed = list_images(images, videos=videos, file_column=columns[0], label_column="none")
            inputs += [images, *(entry.path for entry in listed)]
        _check_outputs(None, report, inputs)
    if images:
        samples = load_samples(images, read_heads(bundle).manifest, max_images, columns)
    else:
        noise = profiler.sample_pixels(manifest.image_shape)
        samples = [Sample("noise", DecodedImage(noise, manifest))]
    if not assumptions.latency_only and any(sample.label is None for sample in samples):
        logger.info("An image without a label is scored by its agreement with the unpruned model")
    comparison = Comparison(bundle, samples, assumptions, threads)
    fastest_ms, unpruned_ms = comparison.fastest_edge_ms, comparison.unpruned_edge_ms
    logger.info("Simulated edge plans take %.1f to %.1f ms", fastest_ms, unpruned_ms)
    replays = comparison.replays(links, deadlines_ms)
    if report:
        write_atomically(report, comparison_page(bundle.folder.resolve().name, comparison, replays))
        logger.info("Wrote %s", report)
    return [replay.metrics | replay.source.summary for replay in replays]
