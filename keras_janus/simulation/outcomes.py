"""What each plan really sends and answers for each image, computed when first asked for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from keras_janus.codecs.registry import codec_at
from keras_janus.core.activations import Activations
from keras_janus.core.plan import Plan
from keras_janus.core.progress import track
from keras_janus.core.schedule import engine_token_counts
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.bench import Bench, Outcome, Score
from keras_janus.teaching.heads import NO_MARGIN

_IMAGES_FOR_SIZES = 2


class Outcomes:
    """Runs the bundle's engine and the real codecs.

    With `latency_only` nothing is classified, and token packets are scaled from a few images'.
    """

    def __init__(self, bench: Bench, samples: Sequence[Sample], latency_only: bool = False) -> None:
        self._bench, self.samples, self.latency_only = bench, samples, latency_only
        self._sizes: dict[tuple[int, Plan], int] = {}
        self._answers: dict[tuple[int, Plan], Outcome] = {}

    @property
    def labelled(self) -> bool:
        return any(sample.label is not None for sample in self.samples)

    def size(self, image: int, plan: Plan) -> int:
        """The packet's bytes."""
        model = self._bench.manifest.model
        whole = self._bench.sent(plan.point, str(plan.codec), model.unpruned)
        if plan.point and self.latency_only and (plan != whole or image >= _IMAGES_FOR_SIZES):
            geometry = self._bench.geometry
            sent, full = (engine_token_counts(p.schedule, geometry)[p.point] for p in (plan, whole))
            return self.size(image % _IMAGES_FOR_SIZES, whole) * sent // full
        plan, pixels = plan if plan.point else whole, self.samples[image].shot.pixels(model)
        if (image, plan) not in self._sizes:
            if plan.point:
                self._run(image, [plan])
            else:
                packet = self._bench.packets.write(plan.flat, pixels, Activations(0, pixels))
                self._sizes[image, plan] = len(packet)
        return self._sizes[image, plan]

    def margin(self, image: int, plan: Plan) -> float:
        found, task = self._answer(image, plan), self._bench.manifest.task
        return NO_MARGIN if found.unknown or found.doubtful else float(task.margin(found.logits))

    def prepare(self, answers: Iterable[tuple[int, Plan]]) -> None:
        """Computes many answers image by image, which lets plans share their first blocks."""
        plans: dict[int, set[Plan]] = defaultdict(lambda: {self._bench.exported})
        for image, plan in answers:
            plans[image].add(self._as_answered(plan))
        for image in track(sorted(plans), "Classifying"):
            self._run(image, [plan for plan in plans[image] if (image, plan) not in self._answers])

    def score(self, image: int, plan: Plan) -> Score:
        own, wanted = (self._answer(image, each) for each in (plan, self._bench.exported))
        return Score.of(self._bench.manifest.task, own, wanted.logits, self.samples[image].label)

    def _as_answered(self, plan: Plan) -> Plan:
        """After a lossless codec, the edge alone gives the same answer."""
        if plan.codec and codec_at(plan.point, plan.codec).lossless:
            return Plan(plan.level)
        return plan

    def _answer(self, image: int, plan: Plan) -> Outcome:
        plan = self._as_answered(plan)
        if (image, plan) not in self._answers:
            self._run(image, [plan])
        return self._answers[image, plan]

    def _run(self, image: int, plans: list[Plan]) -> None:
        outcomes = self._bench.run(self.samples[image].shot, plans)
        for plan, found in zip(plans, outcomes, strict=True):
            self._answers[image, self._as_answered(plan)] = found
            self._sizes[image, plan] = found.size
