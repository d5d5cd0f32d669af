"""Both halves of a split in one process, with the real packet between them."""

from pathlib import Path

from keras_janus.bundle.folder import Bundle
from keras_janus.core.activations import Activations
from keras_janus.core.clock import Stopwatch, check_deadline
from keras_janus.core.defaults import resolve_schedule
from keras_janus.core.plan import Plan
from keras_janus.edge.result import Result
from keras_janus.media.images import ImageSource
from keras_janus.media.inputs import input_pixels
from keras_janus.planning.options import Rules
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.wire.packet import Packets


class InProcessSplit:
    """A LiteRT edge and a Keras cloud under one forced plan. The cut is lossless by default."""

    def __init__(
        self, folder: Path, rules: Rules, threads: int | None, deadline_ms: float | None = None
    ) -> None:
        bundle = Bundle.open(folder)
        self._manifest = manifest = bundle.manifest
        point = manifest.geometry.check_point(rules.point or 0)
        schedule = resolve_schedule(manifest.geometry, rules.alpha, None, manifest.schedule)
        codec = (rules.codec or "float32") if point else "lzw"
        self._plan = Plan(point, schedule, codec, rules.alpha)
        self._deadline_ms = check_deadline(deadline_ms)
        bundle.require("cloud")
        from keras_janus.cloud.engine import CloudEngine  # Slow, so only once the plan is valid.

        self._packets = Packets(manifest)
        self._edge = EdgeEngine(bundle.file("edge"), manifest.geometry, threads)
        self._cloud = CloudEngine(bundle)

    def classify(self, image: ImageSource) -> Result:
        manifest, plan, watch = self._manifest, self._plan, Stopwatch(self._deadline_ms)
        pixels = input_pixels(image, manifest.preprocessing, manifest.image_shape)
        frame = Activations(0, manifest.preprocessing.normalize(pixels))
        watch.lap("preprocess")
        cut = self._edge.run(frame, plan.schedule, plan.point)
        watch.lap("edge")
        packet = self._packets.write(plan, pixels, cut)
        watch.lap("encode")
        logits = self._cloud.finish([self._packets.read(packet)[1]], plan.schedule)[0]
        watch.lap("cloud")
        return Result.of(watch, manifest.labels, logits, plan, "cloud", len(packet))
