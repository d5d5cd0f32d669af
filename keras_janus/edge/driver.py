"""Driving one frame's state machine with the real clock, engine and network."""

import math
from collections.abc import Callable
from concurrent.futures import wait

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.core.activations import Activations
from keras_janus.core.clock import now_ms
from keras_janus.core.network import Network
from keras_janus.core.plan import Plan
from keras_janus.edge import frame as events
from keras_janus.edge.frame import Action, Answer, Observation
from keras_janus.edge.model import Model
from keras_janus.edge.result import Result
from keras_janus.edge.uplink import Call, Uplink
from keras_janus.runtime.engine import Engine
from keras_janus.teaching.heads import Prediction


class Driver:
    """Runs in the caller's thread. Only the request is in the background."""

    def __init__(
        self,
        model: Model,
        engine: Engine,
        uplink: Uplink | None,
        shot: DecodedImage,
        started_ms: float,
    ) -> None:
        self._model, self._engine = model, engine
        self._uplink, self._shot = uplink, shot
        self._started_ms = self._lap_ms = started_ms
        self._stages_ms: dict[str, float] = {}
        self._readings: dict[Plan, Prediction] = {}
        self._run: events.Run | None = None
        self._call: Call | None = None
        self._cut = Activations(0, np.empty(0))
        self._timer_ms, self._packet, self._bytes_sent = math.inf, b"", 0

    def drive(self, opening: Network, handle: Callable[[Observation], list[Action]]) -> Answer:
        try:
            self._lap("preprocess")
            self._shot.pixels(opening)
            actions = handle(events.Ready(self._lap("preprocess")))
            self._lap("plan")
            while True:
                for action in actions:
                    if isinstance(action, Answer):
                        return action
                    self._do(action)
                actions = handle(self._next_event())
        finally:
            if self._call:
                self._call.cancel()

    def result(self, answer: Answer, deadline_ms: float | None) -> Result:
        first, final, quality = answer.first, answer.final, answer.final.quality
        reading, latency_ms = self._readings[final], now_ms() - self._started_ms
        heads = self._model.heads
        stood_in = answer.sure_from is None and final != first
        replaced = final.codec is None and (self._bytes_sent > 0 or stood_in)
        sure = None if answer.sure_from is None else reading.margin >= answer.sure_from
        return Result(
            reading.logits,
            (first if sure is None else final).flat,
            "edge" if final.codec is None else "cloud",
            latency_ms,
            deadline_ms is not None and latency_ms > deadline_ms,
            self._bytes_sent,
            self._stages_ms,
            final.flat if replaced else None,
            heads.manifest.labels,
            output_kind=heads.manifest.output_kind,
            expected_agreement=quality.agreement if quality.known else None,
            sure=sure,
            unknown=reading.unknown,
            features=reading.features,
            model=heads.model_id,
        )

    def _do(self, action: Action) -> None:
        match action:
            case events.Run():
                self._run = action
            case events.SetTimer(at_ms):
                self._timer_ms = at_ms
            case events.Send(useful_ms) if self._uplink:
                self._call = self._uplink.send(self._packet, useful_ms)
                self._bytes_sent = len(self._packet)
            case events.Probe(padding) if self._uplink:
                self._uplink.probe(padding)
            case events.Cancel():
                call, self._call, self._run, self._timer_ms = self._call, None, None, math.inf
                if call and self._uplink:
                    error = call.future.exception() if call.future.done() else None
                    call.cancel()
                    self._uplink.report_failure(error or "too slow")

    def _next_event(self) -> Observation:
        if self._run:
            if computed := self._compute(self._run):
                self._run = None
                return computed
        elif self._call:
            wait([self._call.future], max(self._timer_ms - now_ms(), 0.0) / 1e3)
        if not (self._call and self._call.future.done() and self._uplink):
            self._timer_ms = math.inf
            if not self._run:
                self._lap("wait")
            return events.TimeUp()
        future, self._call = self._call.future, None
        if error := future.exception():
            self._uplink.report_failure(error)
            self._lap("wait")
            return events.Failed()
        outputs, exchange = future.result()
        if outputs.features is None and self._model.needs_features:  # Lessons would not hold.
            self._uplink.report_failure("it gives no features")
            return events.Failed()
        self._readings[self._sent] = self._model.read(self._sent.level, outputs)
        self._stages_ms |= {"network": exchange.network_ms, "cloud": exchange.server_ms}
        self._uplink.report_answer()
        return events.Replied(exchange)

    def _compute(self, run: events.Run) -> events.Computed | None:
        """None if a reply or the timer came first."""
        plan, network = run.choice.plan, run.choice.plan.level.network
        pixels = self._shot.pixels(network)
        if run.resize_ms:
            self._lap("preprocess")
        end = Activations(0, pixels)
        if plan.point:
            start = self._cut if run.from_cut else network.frame(pixels)
            # A run that nothing can overtake waits for its turn on the engine without polling.
            interrupt = self._overtaken if self._call or self._timer_ms < math.inf else None
            stop = plan.point if plan.codec else None
            end = self._engine.run(
                start, plan.schedule, stop, network=network.name, interrupt=interrupt
            )
        if (plan.point and end is start) or self._has_reply():
            self._lap(run.stage)
            return None
        if not plan.codec:
            self._readings[plan] = self._model.read(plan.level, end)
        self._lap(run.stage)
        if plan.codec:
            self._sent, self._cut = plan, end
            self._packet = self._model.packets.write(plan.flat, pixels, end)
            self._lap("encode")
            return events.Computed(size=len(self._packet))
        return (
            events.Computed(margin=self._readings[plan].margin) if run.judged else events.Computed()
        )

    def _has_reply(self) -> bool:
        return bool(self._call and self._call.future.done() and not self._call.future.exception())

    def _overtaken(self) -> bool:
        return self._has_reply() or now_ms() >= self._timer_ms

    def _lap(self, stage: str) -> float:
        earlier, self._lap_ms = self._lap_ms, now_ms()
        self._stages_ms[stage] = self._stages_ms.get(stage, 0.0) + self._lap_ms - earlier
        return self._lap_ms - earlier
