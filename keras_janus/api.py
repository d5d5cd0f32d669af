"""`Bundle`. Each method imports what it needs, so that a device opens one without Keras.

The commands take their flags, defaults and help from these signatures and `Args`, so write those
for both readers. A new argument is a new flag: see `cli.common.options_of`.
"""

import importlib.util
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_janus import __version__
from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.description import (
    describe,
    describe_cascade,
    describe_level,
    describe_route,
)
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError
from keras_janus.bundle.replacing import allow_loss, remove_network
from keras_janus.bundle.watching import read_consistently
from keras_janus.bundle.writing import check_destination
from keras_janus.core.checks import is_number, positive_integer, positive_number
from keras_janus.core.threads import resolve_threads
from keras_janus.media.preprocessing import check_region
from keras_janus.teaching import teacher
from keras_janus.teaching.copying import copy_bundle, write_device_copy
from keras_janus.teaching.heads import model_id
from keras_janus.teaching.learning import read_heads
from keras_janus.teaching.pictures import write_lessons
from keras_janus.teaching.report import class_report

if TYPE_CHECKING:
    from keras_janus.evaluation.simulator import Forecast
    from keras_janus.models.loading import Recipe, Source

logger = logging.getLogger("keras_janus")

PathLike = str | os.PathLike[str]
Costs = float | Sequence[float] | None
Row = dict[str, Any]

_LARGE_MODEL, _SMALL_NETWORK = (
    "google/siglip-base-patch16-224",
    "timm/mobilenetv3_large_100.ra_in1k",
)
_SHOWN_MEAN_COSTS = (0.05, 0.08, 0.125, 0.25, 0.4, 0.6)
_STUDENT_COSTS = (0.3, 0.25)
_MILDER_COSTS = (0.5, 0.35)  # The first student, merging less, with no further training.


class Bundle:
    """The folder that `export_bundle` wrote. It serves wherever a path does.

    `images` is always a folder or a list of images, whose columns `file_column` and
    `label_column` may name. Each method reads the folder afresh.

    >>> import keras_janus as kj
    >>> bundle = kj.Bundle("bundle/")
    >>> levels = bundle.calibrate("photos/")["levels"]
    >>> [row["cost"] <= 0.5 for row in bundle.evaluate("photos/", cost=[1, 0.5])]
    [False, True]
    >>> kj.Client(bundle.write_device_copy("device/"), cost=0.5).classify("cat.jpg").answered_by
    'edge'
    """

    def __init__(self, path: PathLike) -> None:
        self._path = BundleFolder.open(path).folder

    def __fspath__(self) -> str:
        return os.fspath(self._path)

    def __repr__(self) -> str:
        return f"Bundle({os.fspath(self)!r})"

    @classmethod
    def create(
        cls,
        path: PathLike,
        images: PathLike | None = None,
        *,
        unlabelled: PathLike | None = None,
        model: "Source" = _LARGE_MODEL,
        small: "Source" = _SMALL_NETWORK,
        preprocessing: "Recipe | None" = None,
        region: Sequence[float] | None = None,
        replace: bool = False,
        file_column: str | None = None,
        label_column: str | None = None,
        threads: int | None = None,
    ) -> "Bundle":
        """Makes a fast classifier of your own classes, with no training.

        A small network answers each frame, and the model takes those that it is unsure of.
        `report` says how well and how fast.

        Args:
            images: A folder for each class, or a labelled CSV. About eight photos a class do.
            unlabelled: Photos from the place of use, a few hundred if you have them. The model
                labels them for the small network, which then passes on far fewer frames.
            model: An embedding model: a hub id, a checkpoint folder or a .keras file. A classifier
                has its classes already, and takes `unlabelled` alone.
            small: Any network that `add` takes.
            preprocessing: The small network's, as for `add`.
            region: The part of each photo to learn, as for `Client.classify`.
            replace: Allows the loss of networks or of a calibration that the folder holds.

        >>> import keras_janus as kj
        >>> large = kj.ViT((32, 32, 3), 4, 2, 2, 24, pooling="mean")
        >>> small = kj.ViT((16, 16, 3), 8, 1, 2, 12, pooling="mean")
        >>> own = kj.Bundle.create("mine/", "photos/", model=large, small=small)
        >>> kj.Client(own).classify("cat.jpg").label in own.info()["classes"]
        True
        """
        from keras_janus.teaching import photo_sets

        folder, columns = Path(path), (file_column, label_column)
        if images is None and unlabelled is None:
            raise ValueError("`create` needs `images`, a folder for each class. Received: None")
        part = None if region is None else check_region(region)
        labelled = photo_sets.two_classes_or_more(Path(images), columns) if images else []
        others = (
            photo_sets.unlabelled_photos(Path(unlabelled), file_column, part) if unlabelled else []
        )
        if held := check_destination(folder):
            photo_sets.check_same_classes(held, labelled)
        resolve_threads(threads)
        _require_keras("create")
        from keras_janus.models.loading import load_network
        from keras_janus.training.creating import add_frozen, check_frozen, export_large

        network = load_network(small, preprocessing=preprocessing)
        if held:
            check_frozen(held, network, replace=replace)
        bundle = export_large(folder, model, labelled=bool(labelled), replace=replace)
        add_frozen(bundle, network, small)
        if labelled:
            photo_sets.teach_entries(BundleFolder.open(folder), labelled, part, threads)
        if others:
            photo_sets.teach_unlabelled(BundleFolder.open(folder), others, part, threads)
        return cls(folder)

    def report(self, photos: PathLike | None = None, *, threads: int | None = None) -> Row | None:
        """The figures of the cascade that it runs by default, or None if it runs none.

        They are by cross-validation: `accuracy` on the lessons with its `accuracy_interval`, and
        the `agreement` with the model, `second_share` and `mean_cost`. With a folder or list of
        `photos` to time it on, there are `frames_a_second` and `model_frames_a_second` too.
        """
        from keras_janus.teaching.report import cascade_report

        told = read_consistently(self._path, lambda x: cascade_report(x, read_heads(x)))
        if told and photos:
            from keras_janus.evaluation.entry_points import frames_a_second

            told |= frames_a_second(self._open(), Path(photos), told["second_share"], threads)
        return told

    def info(self) -> Row:
        """What `keras-janus info --json` prints. Every file is checked."""
        return read_consistently(self._path, _described)

    def teach(
        self,
        images: PathLike | None = None,
        *,
        label: str | None = None,
        region: Sequence[float] | None = None,
        unlabelled: PathLike | None = None,
        known: PathLike | None = None,
        file_column: str | None = None,
        label_column: str | None = None,
        threads: int | None = None,
    ) -> list[Row]:
        """Stores a lesson for each labelled photo, with a copy of it. Needs no TensorFlow.

        A new label adds a class after the others, and a known one is a correction. Returns each
        class with its `recall` on photos that were left out, and what it is most `taken_for`.

        Args:
            images: A folder for each class, or a labelled CSV. Each picture is copied and kept.
            label: The class of all of `images`, which may then be one photo.
            region: The part of each photo to learn, as for `Client.classify`.
            unlabelled: Photos from the place of use, which the model labels for the bundle's frozen
                network. Their features are kept, and no picture. Where there is no such network,
                MobileNetV3 is added, which takes the full package.
            known: Labelled photos of the model's own classes. A classifier needs them once,
                unless `finetune` made it. They are not copied.
        """
        from keras_janus.teaching import photo_sets

        bundle, columns = self._open(), (file_column, label_column)
        if images is None and (label is not None or not (known or unlabelled)):
            raise ValueError(
                "`teach` needs `images`, `unlabelled` or `known`. Received: images=None"
            )
        part = None if region is None else check_region(region)
        others = (
            photo_sets.unlabelled_photos(Path(unlabelled), file_column, part) if unlabelled else []
        )
        if known is not None:
            photos = photo_sets.known_photos(bundle, Path(known), columns)
            if not photo_sets.gives_features(bundle):
                bundle = self._exported_again()
            photo_sets.supply_classes(bundle, photos)
        entries = []
        if images is not None:
            teacher.check_teachable(bundle := self._open())
            entries = photo_sets.entries_to_teach(bundle, Path(images), label, columns, others)
        if others and not (entries or bundle.classes):
            raise ValueError(f"{self._path} has no classes to label photos with: give `images` too")
        if others and not bundle.manifest.frozen:
            self._add_frozen(_SMALL_NETWORK, None)
        if entries:
            photo_sets.teach_entries(self._open(), entries, part, threads)
        if others:
            photo_sets.teach_unlabelled(self._open(), others, part, threads)
        return class_report(read_consistently(self._path, read_heads))

    def forget(self, label: str | None = None, *more: str, images: PathLike | None = None) -> int:
        """Deletes lessons and their pictures, and returns how many there were.

        They stay forgotten in this folder, whatever model it gets, until they are taught again.

        Args:
            label: All the lessons of this label, and of any `more`.
            images: The lessons of this photo, or of those in this folder. A copy that
                `write_lessons` wrote stands for its original. Unlabelled photos go too.
        """
        from keras_janus.teaching.photo_sets import photos_to_forget

        if label is None and images is None:
            raise ValueError("`forget` needs a label or `images`. Received neither")
        photos = [] if images is None else photos_to_forget(Path(images))
        return teacher.forget(self._path, [] if label is None else [label, *more], photos)

    def write_lessons(self, folder: PathLike) -> int:
        """Writes the lessons' pictures as class folders, for `finetune`, and returns how many.

        Earlier copies in `folder` are deleted if their lesson is forgotten or has another label.
        """
        return read_consistently(self._path, lambda bundle: write_lessons(bundle, Path(folder)))

    def add(
        self,
        model: "Source",
        *,
        labels: Sequence[str] | PathLike | None = None,
        preprocessing: "Recipe | None" = None,
        images: PathLike | None = None,
        frozen: bool = False,
        file_column: str | None = None,
        label_column: str | None = None,
    ) -> Row:
        """Adds a cheaper network with the same classes, as it is. Returns its level, as in `info`.

        Args:
            model: A hub id, a checkpoint folder, or a Keras classifier or its .keras or .h5 file.
            labels: The names of its outputs, or a text file with one a line, if it has none. A
                line's leading number is dropped, unless the bundle's class has it too. For two
                classes, a single sigmoid gives the second one's probability.
            preprocessing: For a Keras model that does not rescale its pixels itself: "raw",
                "unit", "tf", "torch", "caffe", or in Python a dict such as `info` gives.
            images: Up to 100 are classified, and a network that hardly ever agrees is refused.
            frozen: Takes only its features, and leaves it to `teach` to give it the bundle's
                classes. Before an embedding model, a network is always frozen.
        """
        from keras_janus.datasets.samples import labelled_entries

        bundle, checked = self._open(), None
        if frozen or not bundle.manifest.task.has_classes:
            if images is not None or labels is not None:
                raise ValueError(
                    "A frozen network learns from `teach`, and takes no `images` or `labels`. "
                    f"Received: images={images}, labels={labels}"
                )
            return self._add_frozen(model, preprocessing)
        bundle.manifest.check_can_hold_others()
        if images is not None:
            columns = file_column, label_column
            chosen, classes = labelled_entries(
                Path(images), bundle.manifest, *columns, "calibrating"
            )
            checked = chosen.photos, classes
        _require_keras("add")
        from keras_janus.models.loading import load_network
        from keras_janus.training.storing import add_network

        loaded = load_network(
            model, labels=labels, preprocessing=preprocessing, manifest=bundle.manifest
        )
        level = add_network(bundle, loaded, model, checked)[1]
        if not checked:
            logger.warning(
                "The classes and preprocessing of %s have not been tried on images. `calibrate` "
                "does that",
                level.network,
            )
        return describe_level(level)

    def remove(self, variant: str) -> None:
        """Deletes a network that `add` or `distill` stored.

        Args:
            variant: A student or added network, as `info` names it.
        """
        remove_network(self._open(), variant)

    def distill(
        self,
        images: PathLike,
        *,
        cost: Costs = None,
        student: "Source | None" = None,
        preprocessing: "Recipe | None" = None,
        minutes: float = 45,
        replace: bool = False,
        file_column: str | None = None,
        label_column: str | None = None,
    ) -> list[Row]:
        """Trains cheap levels to imitate the model. Called again, a stopped run goes on.

        Returns each level as in `info`, with the agreement that the bundle had `before` at its
        cost, and whether it was `kept`. If none was, more `minutes` go on with the training.

        Args:
            images: A folder, or a CSV of files. It needs no labels.
            cost: A level's share of the work, or several. By default 0.5, 0.35, 0.3 and 0.25.
            student: A cheaper pretrained network, as for `add`, to train under a new head in the
                place of smaller copies of the model. It learns from labels too, if there are any.
            preprocessing: The student's, as for `add`.
            minutes: How long to take.
            replace: Allows the loss of the copies, or of the same student, from an earlier call.
        """
        started, minutes = time.monotonic(), positive_number("minutes", minutes)
        from keras_janus.core.config import ViTConfig
        from keras_janus.datasets.data_set import read_data_set
        from keras_janus.training.planning import check_cost, replaced_by_distill

        bundle, asked = self._open(), _listed(cost)
        if student is None:
            if preprocessing is not None or label_column not in (None, "none"):
                raise ValueError(
                    "`preprocessing` and `label_column` are for a `student`. "
                    f"Received: preprocessing={preprocessing!r}, label_column={label_column!r}"
                )
            config, label_column = ViTConfig(**bundle.manifest.architecture), "none"
            costs = [check_cost(config, each) for each in asked or _STUDENT_COSTS]
        elif asked:
            raise ValueError(
                f"A `student` has its own cost, so give only one of the two. Received: cost={asked}"
            )
        else:
            bundle.manifest.check_can_hold_others()
        earlier = replaced_by_distill(bundle.manifest.networks, student)
        if not replace:  # With it, a warning comes once the new levels have proved better.
            allow_loss(bundle, [f"the network {network}" for network in earlier], allowed=False)
        videos = bundle.manifest.takes_video
        data = read_data_set(
            images, videos=videos, file_column=file_column, label_column=label_column
        )
        bundle.require("cloud")
        _require_keras("distill")
        from keras_janus.models.loading import load_network
        from keras_janus.training.distill import distill_bundle, distill_student

        if student is None:
            milder = () if asked else _MILDER_COSTS
            verdicts = distill_bundle(bundle, data, costs, minutes, started, milder)[1]
        else:
            loaded = load_network(student, preprocessing=preprocessing)
            verdicts = distill_student(bundle, data, loaded, student, minutes, started)[1]
        return [
            {**describe_level(x.level), "before": x.rival.agreement, "kept": x.kept}
            for x in verdicts
        ]

    def calibrate(
        self,
        images: PathLike,
        *,
        max_images: int = 400,
        minutes: float = 4.5,
        codecs: str = "quick",
        file_column: str | None = None,
        label_column: str | None = None,
        runtime: str = "auto",
        threads: int | None = None,
    ) -> dict[str, list[Row]]:
        """Measures each level, cascade and codec, and stores the figures. A stopped run goes on.

        Returns the `levels`, as in `info`, the `cascades` for a few mean costs, and the `codecs`.

        Args:
            images: A folder, or a CSV of files. Labels are optional.
            max_images: The most images to use, spread evenly over the list. At least 4.
            minutes: As many images are measured as fit in this time, and 200 at least.
            codecs: They matter only with a server. "quick" tries them on 48 images, and one on
                all. With "all" each sees every image, and with "none" they keep their figures.
        """
        from keras_janus.datasets.samples import labelled_entries
        from keras_janus.edge.options import CascadeTable
        from keras_janus.evaluation.calibrate import CODEC_CHOICES, calibrate
        from keras_janus.evaluation.calibration_photos import calibration_samples

        bundle, limit = self._open(), positive_integer("max_images", max_images)
        if not (is_number(minutes) and minutes >= 0):
            raise ValueError(f"`minutes` must be at least 0. Received: minutes={minutes!r}")
        if codecs not in CODEC_CHOICES:
            raise ValueError(f"`codecs` must be in {CODEC_CHOICES}. Received: codecs={codecs!r}")
        record, columns = bundle.photo_record(bundle.manifest.networks), (file_column, label_column)
        answers = read_heads(bundle).manifest
        chosen, classes = labelled_entries(Path(images), answers, *columns, "calibrating", record)
        samples, seen = calibration_samples(bundle, chosen.photos, classes, limit)
        seen = seen or min(chosen.seen, len(samples))
        done = read_calibration(calibrate(bundle, samples, minutes, threads, runtime, seen, codecs))
        least = min(level.cost for level in done.levels) if done.cascades else 1
        best = {x: CascadeTable(done).by_cost(x) for x in _SHOWN_MEAN_COSTS if x >= least}
        return {
            "cascades": [{"mean_cost": x, **describe_cascade(y)} for x, y in best.items()],
            "levels": list(map(describe_level, done.levels)),
            "codecs": [describe_route(route) for route in done.routes if route.size],
        }

    def evaluate(
        self,
        images: PathLike,
        *,
        cost: Costs = None,
        mean_cost: Costs = None,
        unknown: PathLike | None = None,
        known_share: float | None = None,
        predictions: PathLike | None = None,
        report: PathLike | None = None,
        file_column: str | None = None,
        label_column: str | None = None,
        runtime: str = "auto",
        providers: Sequence[str] = (),
        threads: int | None = None,
    ) -> list[Row]:
        """Measures accuracy and time, and changes nothing. Returns what `evaluate --json` prints.

        Args:
            images: A folder, or a CSV of files. Labels are optional.
            cost: Only the level that `classify` takes for this cost. There may be several.
            mean_cost: Likewise, the cascade of this mean cost. With neither, every level is run.
            unknown: Photos of no class. Each row then has the share of them that is refused.
            known_share: The share of known photos that are not called unknown. Default: 0.95.
            predictions: A CSV file with a row for each image and level: file, cost, true_index,
                index, label, probability and variant. Not for an embedding model.
            report: An HTML page to write.
        """
        from keras_janus.evaluation.entry_points import evaluate_bundle

        return evaluate_bundle(
            self._open(),
            Path(images),
            costs=_listed(cost),
            mean_costs=_listed(mean_cost),
            unknown=Path(unknown) if unknown else None,
            known_share=known_share,
            predictions=Path(predictions) if predictions else None,
            report=Path(report) if report else None,
            columns=(file_column, label_column),
            runtime=runtime,
            providers=_listed(providers),
            threads=threads,
        )

    def profile(
        self, *, runtime: str = "auto", providers: Sequence[str] = (), threads: int | None = None
    ) -> Row:
        """Fits this machine's latency model afresh, and keeps it for all that plans by it.

        Returns it as `profile --json` prints it. Of several runtimes all are fitted, and the
        fastest one's is returned.

        >>> import keras_janus as kj
        >>> attention = kj.Bundle("bundle/").profile()["stages"]["attend"]
        >>> attention["base"] + 17 * attention["slope"] > 0  # Milliseconds for 17 tokens.
        True
        """
        from keras_janus.evaluation.entry_points import profile_bundle

        return profile_bundle(self._open(), runtime, _listed(providers), threads).to_json()

    def plan(
        self,
        *,
        deadline_ms: float | None,
        mbps: float,
        rtt_ms: float = 40,
        cloud_speedup: float = 1,
        edge_slowdown: float = 1,
        policy: str = "adaptive",
        allow_images: bool = True,
        codec: str | None = None,
        min_agreement: float | None = None,
        threads: int | None = None,
    ) -> "Forecast":
        """What a `Client` would do with a frame on this link, by this machine's profile.

        It needs no server. Returns a plan as `result.plan` is, with `alpha`, `point`, `codec`,
        `schedule`, `variant` and `cost`, and its `predicted_ms` from the call to the answer. That
        is over the deadline if no plan is in time.

        Args:
            mbps: The uplink's rate in Mbit/s.
            rtt_ms: The link's round trip.
            cloud_speedup: The idle server's speed over this machine's.
            edge_slowdown: The device's time over this machine's.
            policy: As for `Client`, like the arguments after it. "janus" is the paper's scheduler.
                The levels of "adaptive" are not the paper's, so pruned ones have no `alpha`.

        >>> import keras_janus as kj
        >>> bundle = kj.Bundle("bundle/")
        >>> plan = bundle.plan(deadline_ms=500, mbps=5, rtt_ms=900, policy="janus")
        >>> plan.alpha, plan.codec, plan.predicted_ms < 500  # Nothing is pruned, or sent.
        (0.0, None, True)
        """
        from keras_janus.edge.options import Rules
        from keras_janus.evaluation.comparison import Assumptions
        from keras_janus.evaluation.entry_points import plan_frame

        rules = Rules(policy, allow_images=allow_images, codec=codec, min_agreement=min_agreement)
        machines = Assumptions(cloud_speedup, edge_slowdown, server_load=0)
        return plan_frame(self._open(), rules, machines, deadline_ms, mbps, rtt_ms, threads)

    def simulate(
        self,
        *,
        deadline_ms: float | Sequence[float],
        mbps: float | Sequence[float] | None = None,
        trace: PathLike | Sequence[PathLike] | None = None,
        images: PathLike | None = None,
        latency_only: bool = False,
        rtt_ms: float | None = None,
        cloud_speedup: float = 1,
        edge_slowdown: float = 1,
        server_load: float = 0.2,
        frames: int = 800,
        max_images: int = 400,
        mean_cost: float | None = None,
        report: PathLike | None = None,
        skip_unreadable: bool = False,
        interval_ms: float | None = None,
        time_unit: str | None = None,
        rate_unit: str | None = None,
        decimal_mark: str | None = None,
        time_column: str | None = None,
        rate_column: str | None = None,
        file_column: str | None = None,
        label_column: str | None = None,
        threads: int | None = None,
    ) -> list[Row]:
        """Compares the policies on each link at each deadline. Returns `simulate --json`'s rows.

        Args:
            deadline_ms: A deadline, or several.
            mbps: The Mbit/s of a constant link, or of several, in place of a `trace`.
            trace: A network trace's file, or several.
            images: A folder, or a CSV of files. Labels are optional.
            latency_only: Skips accuracy, and then needs no `images`.
            rtt_ms: The round trip. By default the trace's pings, or else 40.
            cloud_speedup: The idle server's speed over this machine's.
            edge_slowdown: The device's time over this machine's.
            server_load: The share of the server that other work takes.
            frames: How many frames, for each link and deadline.
            max_images: The most images to use.
            mean_cost: Also compares the cascade of this mean cost.
            report: An HTML page to write.
            skip_unreadable: Logs a trace that cannot be read, and goes on with the others.
            interval_ms: The step of a trace's samples, if they have no times.
            time_unit: The unit of its times: us, ms, s or min.
            rate_unit: The unit of its rates, such as Mbit/s, kbps or MB/s.
            decimal_mark: `.` or `,`, where 1.234 is ambiguous.
            time_column: Its column of times, by heading or by number from 1.
            rate_column: Its column of rates, likewise.

        >>> import keras_janus as kj
        >>> bundle = kj.Bundle("bundle/")
        >>> rows = bundle.simulate(mbps=5, deadline_ms=30, latency_only=True, frames=20)
        >>> {row["policy"]: row["missed"] for row in rows}["cloud-jpeg"]  # The round trip is 40 ms.
        1.0
        """
        from keras_janus.evaluation.comparison import Assumptions
        from keras_janus.evaluation.entry_points import read_links, simulate_bundle
        from keras_janus.evaluation.trace_units import Units

        bundle, traces = self._open(), [Path(path) for path in _listed(trace)]
        assumptions = Assumptions(
            cloud_speedup, edge_slowdown, frames, latency_only, server_load, mean_cost
        )
        units = Units(time_unit, rate_unit, interval_ms, decimal_mark, time_column, rate_column)
        return simulate_bundle(
            bundle,
            read_links(traces, _listed(mbps), units, rtt_ms, skip_unreadable),
            _listed(deadline_ms),
            assumptions,
            images=Path(images) if images else None,
            max_images=max_images,
            columns=(file_column, label_column),
            report=Path(report) if report else None,
            traces=traces,
            threads=threads,
        )

    def export(
        self,
        out: PathLike | None = None,
        *,
        quantize: str | None = "same",
        runtime: str = "litert",
        replace: bool = False,
    ) -> "Bundle":
        """Copies the bundle to `out`, or changes it in place. It needs Keras only for a new file.

        A copy is whole, with the lessons' pictures. `write_device_copy` leaves those out.

        Args:
            quantize: "int8" or None for float32. Another precision needs `out`, and calibrating.
            runtime: "onnx" adds files for ONNX Runtime.
            replace: Allows the loss of networks or of a calibration that `out` holds.
        """
        from keras_janus.runtime.registry import RUNTIMES, check_name

        source, folder = self._open(), Path(out or self)
        in_place, role = (
            folder.resolve() == self._path.resolve(),
            RUNTIMES[check_name(runtime)].role,
        )
        converts = quantize not in ("same", source.manifest.quantize)
        if converts and in_place:
            raise ValueError(
                f"Another precision would discard what was measured for {folder}: "
                "give --out another folder"
            )
        if converts or not source.has(role):
            source.require("cloud")
            _require_keras("export")
            from keras_janus.export.bundles import add_runtime, load_model, write_bundle

        if converts:
            model = load_model(os.fspath(self))
            write_bundle(model, folder, quantize, runtime, source, may_replace=replace)
            return Bundle(folder)
        copy = source if in_place else copy_bundle(source, folder, may_replace=replace)
        if not source.has(role):
            add_runtime(copy, runtime)
        return Bundle(folder)

    def write_device_copy(self, folder: PathLike) -> "Bundle":
        """Writes or refreshes a copy for a device without TensorFlow, with this package in it.

        It has the lessons as labels and features, and none of their pictures.
        """
        read_consistently(self._path, lambda bundle: write_device_copy(bundle, Path(folder)))
        return Bundle(folder)

    def update(
        self,
        source: PathLike,
        *,
        ca_file: PathLike | None = None,
        allow_http: bool = False,
        force: bool = False,
    ) -> Row:
        """Gives this device copy the model of `source`, and keeps its lessons and former model.

        Returns the `model` as results name it, whether it has `changed`, and the `files` and
        `bytes` that were fetched.

        Args:
            source: A bundle or device copy, as a folder or its URL on a static web server.
            ca_file: The authority to trust for https, in place of the system's.
            allow_http: Allows plain http beyond this machine. Anyone on the way can then choose
                the model, and read the password.
            force: Takes a model that is older than the device's, or that it was rolled back from.

        >>> import keras_janus as kj
        >>> device = kj.Bundle("device/")
        >>> newer = kj.export_bundle(kj.ViT((32, 32, 3), 8, 1, 2, 16, num_classes=2), "newer/")
        >>> device.update(newer)["model"] == kj.Client(device).classify("cat.jpg").model
        True
        >>> device.rollback()["model"] == kj.Client("bundle/").classify("cat.jpg").model
        True
        """
        from keras_janus.edge.updating import update_device

        return update_device(self._path, source, ca_file, allow_http=allow_http, force=force)

    def rollback(self) -> Row:
        """Undoes the last `update`, and keeps the lessons taught since. Returns the same keys."""
        from keras_janus.edge.updating import roll_back

        return roll_back(self._path)

    def write_tflite(
        self,
        path: PathLike,
        *,
        variant: str | None = None,
        cost: float | None = None,
        alpha: float | None = None,
        point: int | None = None,
        quantize: str | None = None,
    ) -> Path:
        """Writes one plan as a portable file, for phones and browsers.

        Args:
            variant: One of the bundle's networks, by its name in `info`. The default is a default
                cascade's small network, and "exported" is the large model.
            point: Only the exported model's blocks up to this one, as an edge half.
            quantize: None for float32, "float16" or "int8".
        """
        from keras_janus.export.bundle_tflite import write_portable

        _require_keras("write_tflite")
        return write_portable(self._open(), Path(path), variant, cost, alpha, point, quantize)

    def _add_frozen(self, model: "Source", preprocessing: "Recipe | None") -> Row:
        (bundle := self._open()).manifest.check_can_hold_others(frozen=True)
        _require_keras("add --frozen")
        from keras_janus.models.loading import load_network
        from keras_janus.training.creating import add_frozen

        network = load_network(model, preprocessing=preprocessing)
        if old := bundle.manifest.frozen:
            raise ValueError(f"A bundle holds one frozen network: first `remove` its {old}")
        return describe_level(add_frozen(bundle, network, model))

    def _exported_again(self) -> BundleFolder:
        """With an edge file that gives features. Its other networks and its figures stay."""
        if not (bundle := self._open()).has("cloud"):
            raise ValueError(
                f"{self._path} is a device copy of an earlier release, whose file gives no "
                "features. Run `teach --known` on the full bundle, and copy it again"
            )
        _require_keras("teach --known")
        from keras_janus.export.bundles import load_model, write_bundle

        logger.info("Writing the edge's file again, so that it gives features")
        runtime = "onnx" if bundle.has("onnx") else "litert"
        return write_bundle(
            load_model(os.fspath(self)), self._path, bundle.manifest.quantize, runtime
        )

    def _open(self) -> BundleFolder:
        return BundleFolder.open(self._path)


def _described(bundle: BundleFolder) -> Row:
    """The classes and the hashes are None if the file of the published lessons is damaged."""
    told = describe(bundle) | {"classes": None, "model": None, "former_model": None}
    with suppress(BundleError):
        told |= {"classes": list(bundle.classes), "model": model_id(bundle)}
        if former := bundle.history.former:
            told["former_model"] = model_id(BundleFolder(bundle.folder, former))
    return told | {"keras_janus": __version__}


def _listed(given: object) -> list[Any]:
    """An argument that takes none, one or several."""
    return [] if given is None else np.atleast_1d(np.array(given, object)).tolist()


def _require_keras(method: str) -> None:
    if not all(map(importlib.util.find_spec, ("keras", "tensorflow"))):
        raise ImportError(
            f"`{method}` needs Keras and TensorFlow. They come with the full keras-janus package, "
            "and not with a device copy's"
        )
