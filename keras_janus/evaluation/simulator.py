"""Driving the client's own state machine on a simulated clock, over a network trace.

Frames come at fixed times, so every policy meets the same link. Each finds the device and the link
idle: a late frame does not hold up the next, which favours the policies that are often late.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Cut, Plan
from keras_janus.core.schedule import engine_token_counts
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import Sample
from keras_janus.edge import frame as events
from keras_janus.edge.estimates import (
    BYTES_PER_MS_PER_MBPS,
    LEAST_PADDING,
    PROBE_TIMEOUT_MS,
    Conditions,
    Exchange,
)
from keras_janus.edge.frame import FrameMachine
from keras_janus.edge.planner import Planner, least_alpha
from keras_janus.edge.strategy import Choice, Strategy
from keras_janus.evaluation.evaluator import Evaluator, Outcome, Score
from keras_janus.evaluation.trace import Trace
from keras_janus.media.codecs import codec_at

EPISODE_FRAMES = 50
LOST_AFTER_MS = 10_000.0
_HTTP_BYTES = 300
_IMAGES_FOR_SIZES = 2
_READING_AGES_MS = (100, 200, 300, 400, 500)
_LEAD_MS = 2 * PROBE_TIMEOUT_MS
_AS_PROFILED = Conditions(0.0, 0.0)


@dataclass(frozen=True)
class Record:
    """One frame. `sent` is the plan that went to the server, if one did.

    `answer` is the plan that gave the result, or None if none had come by `LOST_AFTER_MS`.
    """

    start_ms: float
    image: int
    plan: Plan
    answer: Plan | None
    latency_ms: float
    sent: Plan | None = None
    bytes_sent: int = 0
    server_ms: float = 0.0


@dataclass(frozen=True)
class Policy:
    """One that `is_client` runs as `Client` does. The others are told the link's recent rate,
    take the paper's rule on that, and wait for whatever they sent. One that has answered first
    waits until the deadline.
    """

    name: str
    summary: str
    strategy: Strategy
    is_client: bool = False


class Outcomes:
    """What each plan really sends and answers for each image, computed when first asked for.

    With `latency_only` nothing is classified, and token packets are scaled from a few images'.
    """

    def __init__(
        self, evaluator: Evaluator, samples: Sequence[Sample], latency_only: bool = False
    ) -> None:
        self._evaluator, self.samples, self.latency_only = evaluator, samples, latency_only
        self._known: dict[tuple[int, Plan], Outcome] = {}
        self._image_bytes = cache(self._encoded_image_bytes)

    def size(self, image: int, plan: Plan) -> int:
        """The packet's bytes."""
        evaluator = self._evaluator
        whole = evaluator.sent(plan.point, str(plan.codec), evaluator.manifest.model.unpruned)
        if not plan.point:
            return self._image_bytes(image, whole)
        if not self.latency_only:
            return self._outcome(image, plan).size
        sent, full = (engine_token_counts(x.schedule, evaluator.geometry) for x in (plan, whole))
        size = self._outcome(image % _IMAGES_FOR_SIZES, whole).size
        return size * sent[plan.point] // full[plan.point]

    def margin(self, image: int, plan: Plan) -> float:
        return self._outcome(image, plan).margin

    def score(self, image: int, plan: Plan) -> Score:
        own, wanted = (self._outcome(image, x) for x in (_as_run(plan), self._evaluator.exported))
        return Score.of(own, wanted.logits, self.samples[image].label)

    def prepare(self, answers: Iterable[tuple[int, Plan]]) -> None:
        """Computes many answers image by image, which lets plans share their first blocks."""
        plans: dict[int, set[Plan]] = defaultdict(lambda: {self._evaluator.exported})
        for image, plan in answers:
            plans[image].add(_as_run(plan))
        for image in track(sorted(plans), "Classifying"):
            self._run(image, [plan for plan in plans[image] if (image, plan) not in self._known])

    def _encoded_image_bytes(self, image: int, plan: Plan) -> int:
        pixels = self.samples[image].shot.pixels(plan.level.network)
        return len(self._evaluator.packets.write(plan.flat, pixels, Activations(0, pixels)))

    def _outcome(self, image: int, plan: Plan) -> Outcome:
        if (image, plan) not in self._known:
            self._run(image, [plan])
        return self._known[image, plan]

    def _run(self, image: int, plans: list[Plan]) -> None:
        outcomes = self._evaluator.run(self.samples[image].shot, plans)
        self._known |= {(image, plan): x for plan, x in zip(plans, outcomes, strict=True)}


def _as_run(plan: Plan) -> Plan:
    """After a lossless image codec, the edge alone gives the same answer, and packs nothing."""
    is_exact = plan.codec and not plan.point and codec_at(0, plan.codec).lossless
    return Plan(plan.level) if is_exact else plan


def frame_times(trace: Trace, frames: int, deadline_ms: float) -> list[np.ndarray]:
    """Episodes of consecutive frames, spread evenly over the trace. Ten a second at the most."""
    period, episodes = max(deadline_ms, 100.0), -(-frames // EPISODE_FRAMES)
    counts = np.diff(np.linspace(0, frames, episodes + 1).round()).astype(int)
    # A whole number of laps ahead, so that the first probe has time before the first frame.
    origin = np.ceil(_LEAD_MS / trace.duration_ms) * trace.duration_ms
    starts = origin + np.arange(episodes) * trace.duration_ms / episodes
    return [start + period * np.arange(n) for start, n in zip(starts, counts, strict=True)]


@dataclass(frozen=True)
class Simulator:
    """One policy on one trace at one deadline."""

    policy: Policy
    outcomes: Outcomes
    trace: Trace
    deadline_ms: float
    preprocess_ms: float

    def run(self, episodes: list[np.ndarray]) -> list[Record]:
        images, records = itertools.cycle(range(len(self.outcomes.samples))), []
        for times in episodes:
            play = _Client(self, float(times[0])).frame if self.policy.is_client else self._baseline
            records += [play(float(time), next(images)) for time in times]
        return records

    def round_trip_ms(self, now: float, size: int) -> float:
        return self.trace.sent_at(now, size + _HTTP_BYTES) - now + self.trace.rtt_at(now)

    def _baseline(self, start_ms: float, image: int) -> Record:
        now = start_ms + self.preprocess_ms
        past = [now - age for age in _READING_AGES_MS]
        mbps = statistics.harmonic_mean([self.trace.mbps_at(time) for time in past])
        rtt_ms = statistics.median(self.trace.rtt_at(time) for time in past)
        told = replace(_AS_PROFILED, bytes_per_ms=mbps * BYTES_PER_MS_PER_MBPS, rtt_ms=rtt_ms)
        left_ms = self.deadline_ms - self.preprocess_ms
        if (usual := self.policy.strategy.usual).cascades:
            return self._ask_if_unsure(usual, start_ms, image)
        choice = least_alpha(self.policy.strategy, told, left_ms)
        now, plan = now + choice.edge_ms, choice.plan
        if plan.codec is None:
            return Record(start_ms, image, plan, plan, now - start_ms)
        size, limit_ms = self.outcomes.size(image, plan), max(LOST_AFTER_MS, 2 * self.deadline_ms)
        latency_ms = now + self.round_trip_ms(now, size) + choice.cloud_ms - start_ms
        answer, latency_ms = (plan, latency_ms) if latency_ms <= limit_ms else (None, limit_ms)
        return Record(start_ms, image, plan, answer, latency_ms, plan, size, choice.cloud_ms)

    def _ask_if_unsure(self, first: Choice, start_ms: float, image: int) -> Record:
        took_ms, plan = self.preprocess_ms + first.edge_ms, first.plan
        if self.outcomes.margin(image, plan) >= first.cascades[0].threshold:
            return Record(start_ms, image, plan, plan, took_ms)
        (sent,) = self.policy.strategy.remote.choices
        size, took_ms = self.outcomes.size(image, sent.plan), took_ms + self.preprocess_ms
        sent_ms = took_ms + sent.edge_ms
        latency_ms = sent_ms + self.round_trip_ms(start_ms + sent_ms, size) + sent.cloud_ms
        answer = sent.plan if latency_ms <= self.deadline_ms else plan
        latency_ms = max(min(latency_ms, self.deadline_ms), sent_ms)
        return Record(start_ms, image, plan, answer, latency_ms, sent.plan, size, sent.cloud_ms)


@dataclass(frozen=True, kw_only=True)
class Forecast(Cut):
    """The plan that a frame sets out on, and its time from the call to the answer."""

    predicted_ms: float


def forecast(
    strategy: Strategy, deadline_ms: float | None, mbps: float, rtt_ms: float, preprocess_ms: float
) -> Forecast:
    """Follows one frame up to its plan, on a client that knows its link and has had no delay."""
    planner = Planner()
    planner.estimates.assume(mbps, rtt_ms, preprocess_ms)
    frame = FrameMachine(planner, strategy, deadline_ms)
    frame.open(0.0)
    now_ms = preprocess_ms
    event: events.Observation = events.Ready(preprocess_ms)
    while isinstance(action := frame.handle(now_ms, event)[-1], events.Run):
        choice, event = action.choice, events.Computed()
        now_ms += action.resize_ms + choice.edge_ms
        if action.stage != "standby":  # A small network may run before the frame is planned.
            break
    if choice.plan.codec:
        now_ms += planner.estimates.reply_ms(choice.size, choice.cloud_ms)
    return Forecast(**vars(choice.plan.flat), predicted_ms=float(now_ms))


class _Client:
    """A newly started client. It learns of an event only once the clock has passed it."""

    def __init__(self, setup: Simulator, start_ms: float) -> None:
        self._setup, self._planner = setup, Planner()
        self._news: tuple[float, Callable[[], None]] | None = None
        if setup.policy.strategy.remote:
            self._probe(start_ms - _LEAD_MS, LEAST_PADDING)

    def frame(self, start_ms: float, image: int) -> Record:
        setup, now = self._setup, start_ms + self._setup.preprocess_ms
        if self._news and self._news[0] <= now:
            self._news[1]()
            self._news = None
        frame = FrameMachine(self._planner, setup.policy.strategy, start_ms + setup.deadline_ms)
        frame.open(start_ms)
        ready = now, events.Ready(setup.preprocess_ms)
        coming: dict[type, tuple[float, events.Observation]] = {events.Ready: ready}
        running: Choice | None = None
        sent, size, server_ms = None, 0, 0.0
        while True:
            now, event = coming.pop(min(coming, key=lambda kind: coming[kind][0]))
            for action in frame.handle(now, event):
                match action:
                    case events.Run(running):
                        done = self._computed(image, running.plan, action.judged)
                        coming[events.Computed] = now + action.resize_ms + running.edge_ms, done
                    case events.Send() if running:
                        sent, size, server_ms = running.plan, done.size, running.cloud_ms
                        network_ms = setup.round_trip_ms(now, size)
                        reply = events.Replied(Exchange(size, network_ms, server_ms, server_ms))
                        coming[events.Replied] = now + network_ms + server_ms, reply
                    case events.SetTimer(at_ms):
                        coming[events.TimeUp] = max(at_ms, now), events.TimeUp()
                    case events.Cancel():
                        coming.clear()
                    case events.Probe(padding):
                        self._probe(now, padding)
                    case events.Answer(first, final):
                        plans, latency_ms = (first, final), now - start_ms
                        return Record(start_ms, image, *plans, latency_ms, sent, size, server_ms)

    def _computed(self, image: int, plan: Plan, judged: bool) -> events.Computed:
        outcomes = self._setup.outcomes
        if plan.codec:
            return events.Computed(size=outcomes.size(image, plan))
        return events.Computed(margin=outcomes.margin(image, plan)) if judged else events.Computed()

    def _probe(self, now: float, padding: int) -> None:
        exchanges: list[Exchange] = []
        for size in dict.fromkeys([0, padding]):
            exchanges.append(Exchange(size, self._setup.round_trip_ms(now, size)))
            now += min(exchanges[-1].network_ms, PROBE_TIMEOUT_MS)
            if exchanges[-1].network_ms > PROBE_TIMEOUT_MS:
                self._news = now, partial(self._planner.probe_failed, now)
                return
        padded = exchanges[1] if padding else None
        self._news = now, partial(self._planner.probed, now, exchanges[0], padded)
