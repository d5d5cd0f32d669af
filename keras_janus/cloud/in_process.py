"""Both halves of a split in one process, with the real packet between them."""

import itertools
from pathlib import Path

from keras_janus.bundle.folder import Bundle
from keras_janus.core.clock import check_deadline, now_ms
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.plan import Plan
from keras_janus.edge.result import Result
from keras_janus.media.images import ImageSource
from keras_janus.media.inputs import input_pixels
from keras_janus.planning.options import Rules
from keras_janus.runtime.registry import open_engine, usable_runtimes
from keras_janus.wire.packet import Packets


class InProcessSplit:
    """An exported edge and a Keras cloud under one forced plan. The cut is lossless by default."""

    def __init__(
        self,
        folder: Path,
        rules: Rules,
        threads: int | None,
        deadline_ms: float | None = None,
        runtime: str = "auto",
    ) -> None:
        bundle = Bundle.open(folder)
        self._manifest = manifest = bundle.manifest
        point = manifest.geometry.check_point(rules.point or 0)
        schedule = resolve_schedule(
            manifest.geometry, rules.alpha, None, manifest.schedule, rules.cost
        )
        codec = (rules.codec or "float32") if point else "lzw"
        self._plan = Plan(point, schedule, codec, rules.alpha, cost=manifest.cost(schedule))
        self._deadline_ms = check_deadline(deadline_ms)
        runtime = usable_runtimes(bundle, runtime)[0]
        if rules.offload == "unsure":
            raise ValueError("With a point, offload='unsure' needs a server. Received none")
        bundle.require("cloud")
        from keras_janus.cloud.keras_stages import keras_engine  # Slow, so only for a valid plan.

        self._packets = Packets(manifest)
        self._edge = open_engine(bundle, runtime, threads, only=[None])
        self._cloud = keras_engine(bundle)

    def classify(self, image: ImageSource) -> Result:
        manifest, plan, times = self._manifest, self._plan, [now_ms()]
        pixels = input_pixels(image, manifest.preprocessing, manifest.image_shape)
        frame = manifest.frame(pixels)
        times.append(now_ms())
        cut = self._edge.run(frame, plan.schedule, plan.point)
        times.append(now_ms())
        packet = self._packets.write(plan, pixels, cut)
        times.append(now_ms())
        logits = self._cloud.finish([self._packets.read(packet)[1]], plan.schedule)[0]
        times.append(now_ms())
        laps = (end - start for start, end in itertools.pairwise(times))
        stages = dict(zip(("preprocess", "edge", "encode", "cloud"), laps, strict=True))
        latency = times[-1] - times[0]
        late = self._deadline_ms is not None and latency > self._deadline_ms
        figures = latency, late, len(packet), stages
        return Result(
            logits,
            plan,
            "cloud",
            *figures,
            _labels=manifest.labels,
            output_kind=manifest.output_kind,
        )
