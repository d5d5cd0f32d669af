"""Running plans on images, each shared stretch of blocks only once, and scoring their answers."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.activations import Activations
from keras_janus.core.plan import Level, Plan, Route
from keras_janus.core.quality import EXACT, Quality
from keras_janus.core.schedule import Schedule
from keras_janus.core.task import Task
from keras_janus.core.threads import single_blas_thread
from keras_janus.datasets.samples import Sample
from keras_janus.runtime.codecs import codec_at
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.packet import Packets
from keras_janus.runtime.pool import EnginePool
from keras_janus.runtime.registry import DEFAULT_RUNTIME, open_engine
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE
from keras_janus.teaching.heads import NO_MARGIN, Heads
from keras_janus.teaching.learning import read_heads


class Outcome(NamedTuple):
    """`size` is the packet's bytes, or 0 if the plan sends none. The rest is a `Prediction`'s."""

    logits: np.ndarray
    size: int = 0
    distance: float | None = None
    unknown: bool | None = None
    doubtful: bool = False


class Score(NamedTuple):
    """One answer to one image, beside a reference. What has no meaning for it is NaN or -1.

    `rank` is how many classes score above the true one. `margin` takes no heed of `unknown`.
    """

    agreement: float
    loss: float
    size: int = 0
    margin: float = math.nan
    answer: int = -1
    probability: float = math.nan
    rank: int = -1
    distance: float = math.nan
    unknown: float = math.nan

    @classmethod
    def of(cls, task: Task, found: Outcome, reference: np.ndarray, label: int | None) -> "Score":
        logits, wanted = found.logits.astype(np.float64), reference.astype(np.float64)
        closeness = float(task.agreement(logits, wanted)), float(task.loss(logits, wanted))
        if not task.has_classes:
            return cls(*closeness, found.size)
        rank = -1
        if label is not None and len(logits) > 1:
            rank = int((logits > logits[label]).sum() + (logits[:label] == logits[label]).sum())
        margin = NO_MARGIN if found.doubtful else float(task.margin(logits))
        answer, best = int(logits.argmax()), float(task.scores(logits).max())
        distance, unknown = np.array([found.distance, found.unknown], np.float64).tolist()
        return cls(*closeness, found.size, margin, answer, best, rank, distance, unknown)


class Scores:
    """One plan's scores, image by image, as arrays."""

    def __init__(self, rows: Sequence[Score]) -> None:
        columns = np.array(rows, np.float64).reshape(-1, len(Score._fields)).T
        self.agreement, self.loss, self.size, self.margin, answer, self.probability = columns[:6]
        rank, self.distance, self.unknown = columns[6:]
        self.answer, self.rank = answer.astype(int), rank.astype(int)

    @property
    def top1(self) -> float | None:
        return float(np.mean(self.rank[self.rank >= 0] == 0)) if (self.rank >= 0).any() else None

    def quality(self, task: Task) -> Quality:
        return Quality.of(self.agreement, self.loss, task)


class Evaluator:
    """A bundle's engines, standing in for both the edge and the cloud.

    It answers by the lessons, and `manifest` has their classes.
    """

    def __init__(
        self,
        manifest: Manifest,
        pool: EnginePool,
        heads: Heads,
        known_share: float = DEFAULT_KNOWN_SHARE,
    ) -> None:
        self.heads, self._known_share = heads, known_share
        self.manifest, self.geometry, self.pool = self.heads.manifest, manifest.geometry, pool
        self.engine, self.packets = pool.engines[0], Packets(manifest)
        self.exported = Plan(Level(manifest.model, manifest.schedule, EXACT))

    @classmethod
    def for_batches(
        cls, bundle: BundleFolder, runtime: str = DEFAULT_RUNTIME, threads: int | None = None
    ) -> "Evaluator":
        load = functools.partial(open_engine, bundle, runtime)
        return cls(bundle.manifest, EnginePool.sharing(threads, load), read_heads(bundle))

    def sent(self, point: int, codec: str, schedule: Schedule | None = None) -> Plan:
        """The plan that sends the exported model's image or tokens."""
        level = Level.unmeasured(self.manifest.model, schedule)
        return Plan(level, Route(point, codec, codec_at(point, codec).prior))

    def run(self, shot: DecodedImage, plans: Sequence[Plan]) -> list[Outcome]:
        """What each plan sends and answers for one image."""
        with self.pool.borrowed() as engine, single_blas_thread():
            states: dict[Hashable, Activations] = {}
            return [self._outcome(engine, shot, plan, states) for plan in plans]

    def score(self, sample: Sample, plans: Sequence[Plan]) -> list[Score]:
        """Compares coded tokens with the same tokens uncoded, and all else with the model."""
        references = [Plan(x.level) if x.codec and x.point else self.exported for x in plans]
        found, task = self.run(sample.shot, [*plans, *references]), self.manifest.task
        pairs = zip(found, found[len(plans) :], strict=False)
        return [Score.of(task, own, wanted.logits, sample.label) for own, wanted in pairs]

    def scores(
        self,
        samples: Sequence[Sample],
        plans: Sequence[Plan],
        description: str = "Measuring levels",
    ) -> dict[Plan, Scores]:
        rows = self.pool.map(lambda x: self.score(x, plans), samples, description)
        return dict(zip(plans, map(Scores, zip(*rows, strict=True)), strict=True))

    def _outcome(
        self, engine: Engine, shot: DecodedImage, plan: Plan, states: dict[Hashable, Activations]
    ) -> Outcome:
        network, packet = plan.level.network, b""

        def advance(stop: int) -> Activations:
            if (key := _prefix(plan, 0)) not in states:
                states[key] = shot.frame(network)
            state = states[key]
            for point in range(1, stop + 1):
                if (key := _prefix(plan, point)) not in states:
                    states[key] = engine.run(state, plan.schedule, point, network=plan.variant)
                state = states[key]
            return state

        def outcome(outputs: Activations) -> Outcome:
            x = self.heads.answer(plan.level, outputs, self._known_share)
            return Outcome(x.logits, len(packet), x.distance, x.unknown, x.doubtful)

        if plan.codec:
            packet = self.packets.write(plan.flat, shot.pixels(network), advance(plan.point))
            if not codec_at(plan.point, plan.codec).lossless:
                received = self.packets.read(packet)[1]
                return outcome(engine.run(received, plan.schedule))
        return outcome(advance(network.geometry.edge_only if network.geometry else 1))


def _prefix(plan: Plan, point: int) -> Hashable:
    """All that the tokens at `point` depend on."""
    merge, drop = plan.schedule.merge[:point], plan.schedule.drop[:point]
    return plan.variant, point, merge, drop, any(merge) and plan.schedule.method
