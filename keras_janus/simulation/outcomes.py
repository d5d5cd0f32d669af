"""What each plan really sends and answers for each image, computed when first asked for."""

from collections.abc import Sequence

import numpy as np

from keras_janus.core.plan import Plan
from keras_janus.core.schedule import Schedule, engine_token_counts
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.measure import Bench
from keras_janus.wire.packet import Packets

_IMAGES_FOR_SIZES = 2


class Outcomes:
    """Runs the bundle's engine and the real codecs.

    An image without a label counts as correct where it gets the model's own answer. With
    `latency_only` nothing is classified, and token packets are scaled from those of a few images.
    """

    def __init__(
        self, bench: Bench, packets: Packets, samples: Sequence[Sample], latency_only: bool = False
    ) -> None:
        self._bench, self._packets, self.samples = bench, packets, samples
        self.latency_only = latency_only
        self._unpruned = Schedule([0] * bench.geometry.num_layers)
        self._sizes: dict[tuple[int, Plan], int] = {}
        self._answers: dict[tuple[int, Plan], int] = {}

    def size(self, image: int, plan: Plan) -> int:
        """The packet's bytes."""
        if plan.point == 0:
            plan = Plan(0, self._unpruned, plan.codec)
        elif self.latency_only and (plan.schedule.prunes or image >= _IMAGES_FOR_SIZES):
            whole = Plan(plan.point, self._unpruned, plan.codec)
            sent, full = (
                engine_token_counts(p.schedule, self._bench.geometry)[p.point]
                for p in (plan, whole)
            )
            return self.size(image % _IMAGES_FOR_SIZES, whole) * sent // full
        if (image, plan) not in self._sizes:
            self._run(image, plan, finish=plan.point > 0 and not self.latency_only)
        return self._sizes[image, plan]

    def correct(self, image: int, plan: Plan) -> bool:
        label = self.samples[image].label
        if label is None:
            manifest = self._bench.manifest
            label = self._answer(image, Plan(manifest.geometry.edge_only, manifest.schedule))
        return self._answer(image, plan) == label

    def _answer(self, image: int, plan: Plan) -> int:
        if plan.codec in ("lzw", "float32"):  # Lossless, so the edge alone gives the same.
            plan = Plan(self._bench.geometry.edge_only, plan.schedule)
        if (image, plan) not in self._answers:
            self._run(image, plan, finish=True)
        return self._answers[image, plan]

    def _run(self, image: int, plan: Plan, finish: bool) -> None:
        sample, engine = self.samples[image], self._bench.engine
        state = engine.run(self._bench.frame(sample), plan.schedule, plan.point)
        if plan.codec:
            packet = self._packets.write(plan, sample.pixels, state)
            self._sizes[image, plan] = len(packet)
            finish = finish and plan.codec not in ("lzw", "float32")
            state = self._packets.read(packet)[1] if finish else state
        if finish:
            self._answers[image, plan] = int(np.argmax(engine.run(state, plan.schedule).values))
