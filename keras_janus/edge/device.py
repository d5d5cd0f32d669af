"""Answering frames: a model, an engine and a link, which drive each frame's state machine."""

import logging
import math
import threading
import weakref
from concurrent.futures import Future, wait
from contextlib import nullcontext

from keras_janus.bundle.calibration import read_calibration
from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import kind_of_role
from keras_janus.core.clock import now_ms
from keras_janus.core.geometry import Activations
from keras_janus.core.plan import Level, Plan
from keras_janus.core.profile import Profile
from keras_janus.core.threads import single_blas_thread
from keras_janus.edge import frame, notices
from keras_janus.edge.budget import Budget, OrderedBudget
from keras_janus.edge.connection import Cancellation, ConfigurationError, OtherModelError
from keras_janus.edge.estimates import LEAST_PADDING
from keras_janus.edge.frame import Action, Answer, FrameMachine, Observation
from keras_janus.edge.options import Rules, allowed_plans, cascade_plans
from keras_janus.edge.planner import Planner
from keras_janus.edge.remote import Inference, Measurement, ServerInfo, Transport
from keras_janus.edge.result import Result
from keras_janus.edge.strategy import Strategy
from keras_janus.media.codecs import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.packet import Packets
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE
from keras_janus.teaching.heads import Prediction, check_known_share
from keras_janus.teaching.learning import read_heads

logger = logging.getLogger("keras_janus")

_NETWORK_KINDS = ("edge", "onnx", "distilled", "network")


class Model:
    """A bundle as it was read, under the user's rules. It stays the same whatever is written.

    `manifest` describes the networks, and `heads.manifest` the answers that lessons give. `asked`
    are the user's own rules, to which `rules` adds the bundle's default cascade.
    """

    def __init__(
        self, bundle: BundleFolder, rules: Rules, known_share: float | None = None
    ) -> None:
        self.known_share = (
            DEFAULT_KNOWN_SHARE if known_share is None else check_known_share(known_share)
        )
        self.bundle = bundle
        self.manifest, self.heads = bundle.manifest, read_heads(bundle)
        if rules.answers_first and not self.heads.manifest.task.has_classes:
            raise ValueError(
                f"{bundle.folder} holds an embedding model, which has no margin to be unsure by. "
                f"Received: offload={rules.offload!r}, mean_cost={rules.mean_cost}"
            )
        self.calibration = self.heads.calibration(read_calibration(bundle))
        self.asked, self.rules = rules, rules.for_bundle(self.calibration)

    def read(self, level: Level, outputs: Activations) -> Prediction:
        # A discriminant's product would leave BLAS's threads spinning on the next frame's cores.
        with single_blas_thread() if self.heads.by_role else nullcontext():
            return self.heads.answer(level, outputs, self.known_share)

    def has_networks_of(self, bundle: BundleFolder) -> bool:
        """Whether one engine serves both."""
        ours, theirs = (
            manifest.only_files(lambda role: kind_of_role(role) in _NETWORK_KINDS)
            for manifest in (self.manifest, bundle.manifest)
        )
        return ours == theirs

    def networks_alone(self) -> set[str | None]:
        """The names of those that a device without a server can come to run."""
        if self.rules.answers_first:
            allowed = cascade_plans(self.calibration, self.rules)[0]
        else:
            allowed = allowed_plans(self.calibration, self.rules, None)
        return {plan.variant for plan in (*allowed.local, *allowed.fallbacks)}


class Device:
    """Safe across threads. `lock` guards the planner and the model. No work is done under it."""

    def __init__(
        self, model: Model, engine: Engine, profile: Profile, transport: Transport | None
    ) -> None:
        self.model, self.engine, self.profile, self.transport = model, engine, profile, transport
        self.lock, self.planner = threading.Lock(), Planner()
        self._replanning = threading.Lock()  # A probe and a reload each make a new strategy.
        self._server: ServerInfo | None = None
        self._refusal: ConfigurationError | None = None
        self._logged: set[str] = set()
        self._warned_of_deadline = self._closed = False
        self.strategy = self._strategy(model, None)
        mean_cost = model.rules.mean_cost
        self.budget: Budget | OrderedBudget | None = Budget(mean_cost) if mean_cost else None

    def take(self, model: Model) -> bool:
        """Goes on with `model`, with the link as it is, if this engine can run it."""
        former = self.model
        if not former.has_networks_of(model.bundle):
            return False
        same_plans = (former.calibration, former.rules) == (model.calibration, model.rules)
        if not (same_plans or model.networks_alone() <= self.engine.models.keys()):
            return False
        with self._replanning:
            strategy = self.strategy if same_plans else self._strategy(model, self._server)
            with self.lock:  # No frame runs one model by the plans of another.
                self.model, self.strategy = model, strategy
        return True

    def connect(self, *, strict: bool) -> None:
        """Meets the server, if it can be reached. With `strict`, another model there raises."""
        if self.transport and not self._closed:
            measured = self.transport.measure(LEAST_PADDING)
            if strict and isinstance(error := measured.exception(), OtherModelError):
                raise ValueError(str(error))
            self._note_probe(measured)
            self.raise_refusal()

    def answer(
        self,
        image: DecodedImage,
        started_ms: float,
        deadline_ms: float | None,
        engine: Engine | None = None,
    ) -> Result:
        """`engine` is a copy of the device's own, to run this frame on."""
        allowed_ms = deadline_ms if self.transport is None or self.transport.timed else None
        due_ms = None if allowed_ms is None else started_ms + allowed_ms
        driver = _Driver(self, engine or self.engine, image, started_ms)
        answer = driver.drive(due_ms)
        if allowed_ms is not None and not self._warned_of_deadline:
            warned = notices.warn_of_deadline(allowed_ms, answer.final, self.strategy)
            self._warned_of_deadline = warned
        return driver.result(answer, deadline_ms)

    def close(self) -> None:
        self._closed = True
        if self.transport:
            self.transport.close()

    def probe(self, padding: int) -> None:
        """Measures the link in the background, and tells the planner."""
        assert self.transport is not None
        # Weakly, or a closed client's engine would outlive it.
        reference = weakref.ref(self)

        def note(measured: Future[Measurement]) -> None:
            if device := reference():
                device._note_probe(measured)

        self.transport.measure(padding).add_done_callback(note)

    def report_failure(self, cause: BaseException | str) -> None:
        """Raises a `ConfigurationError`. Logs an outage, or a model's leaving, only once."""
        if isinstance(cause, ConfigurationError):
            raise cause
        kind = "other model" if isinstance(cause, OtherModelError) else "outage"
        if self.transport and kind not in self._logged and not self._closed:
            self._logged |= {kind, "outage"}
            url = self.transport.url
            logger.warning("No answer from %s (%s). The edge answers meanwhile.", url, cause)

    def report_answer(self) -> None:
        logged, self._logged = self._logged, set()
        if self.transport and logged:
            logger.info("%s answers again", self.transport.url)

    def raise_refusal(self) -> None:
        """Raises if a probe was refused. The next probe finds that again if it still holds."""
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def _note_probe(self, measured: Future[Measurement]) -> None:
        """The planner starts no other probe until it has heard of this one."""
        at_ms = now_ms()
        try:
            ping, padded, server = measured.result()
            with self._replanning:
                if server is not self._server:
                    self.strategy, self._server = self._strategy(self.model, server), server
        except Exception as error:  # Of any kind, since a server's profile is not ours to trust.
            # A traceback would keep this device, and its engine, for as long as the future lives.
            error.__traceback__ = None
            with self.lock:
                self.planner.probe_failed(at_ms)
                if isinstance(error, ConfigurationError):
                    self._refusal = error
                else:
                    self.report_failure(error)
        else:
            with self.lock:
                self.planner.probed(at_ms, ping, padded)

    def _strategy(self, model: Model, server: ServerInfo | None) -> Strategy:
        """Until the server is known, the edge's profile and the usual codecs stand in."""
        codecs = None
        if server:
            codecs = {*IMAGE_CODECS, *TOKEN_CODECS}.intersection(server.codecs)
        elif self.transport:
            codecs = {*(name for name, codec in IMAGE_CODECS.items() if codec.usual), *TOKEN_CODECS}
        cloud = server.profile if server else self.profile
        return Strategy.of(model.calibration, model.rules, self.profile, cloud, codecs)


class _Driver:
    """Does what one frame's state machine says, in the caller's thread. Only a request is not."""

    def __init__(
        self, device: Device, engine: Engine, image: DecodedImage, started_ms: float
    ) -> None:
        self._device, self._engine, self._image = device, engine, image
        with device.lock:
            self._model, self._strategy = device.model, device.strategy
        self._started_ms = self._lap_ms = started_ms
        # What the budget has allowed for. A frame that it never judges has its mean cost to spend.
        self._charged = device.budget.mean_cost if device.budget else 0.0
        self._stages_ms: dict[str, float] = {}
        self._predictions: dict[Plan, Prediction] = {}
        self._cut: Activations
        self._run: frame.Run | None = None
        self._reply: Future[Inference] | None = None
        self._timer_ms, self._packet, self._bytes_sent = math.inf, b"", 0

    def drive(self, due_ms: float | None) -> Answer:
        device = self._device
        machine = FrameMachine(device.planner, self._strategy, due_ms)
        with device.lock:
            opening = machine.open(now_ms())
        self._lap("preprocess")
        self._image.pixels(opening)
        event: Observation = frame.Ready(self._lap("preprocess"))
        try:
            while True:
                device.raise_refusal()
                with device.lock:
                    actions = machine.handle(now_ms(), event)
                if isinstance(event, frame.Ready):
                    self._lap("plan")
                for action in actions:
                    if isinstance(action, Answer):
                        if device.budget:
                            device.budget.charge(action.cost - self._charged)
                        return action
                    self._do(action)
                event = self._next_event()
        finally:
            if self._reply:
                self._cancellation.cancel()

    def result(self, answer: Answer, deadline_ms: float | None) -> Result:
        first, final, quality = answer.first, answer.final, answer.final.quality
        prediction, heads = self._predictions[answer.final], self._model.heads
        stood_in = answer.sure_from is None and final != first
        replaced = final.codec is None and (self._bytes_sent > 0 or stood_in)
        sure = None if answer.sure_from is None else _margin(prediction) >= answer.sure_from
        latency_ms = now_ms() - self._started_ms
        return Result(
            prediction.logits,
            (first if sure is None else final).flat,
            "edge" if final.codec is None else "cloud",
            latency_ms,
            deadline_ms is not None and latency_ms > deadline_ms,
            self._bytes_sent,
            self._stages_ms,
            final.flat if replaced else None,
            heads.manifest.labels,
            output_kind=heads.manifest.output_kind,
            cost=answer.cost,
            expected_agreement=quality.agreement if quality.known else None,
            sure=sure,
            unknown=prediction.unknown,
            features=prediction.features,
            model=heads.model_id,
        )

    def _do(self, action: Action) -> None:
        device = self._device
        match action:
            case frame.Run():
                self._run = action
            case frame.SetTimer(at_ms):
                self._timer_ms = at_ms
            case frame.Send(useful_ms) if device.transport:
                self._cancellation = Cancellation()
                self._reply = device.transport.send(self._packet, useful_ms, self._cancellation)
                self._bytes_sent = len(self._packet)
            case frame.Probe(padding):
                device.probe(padding)
            case frame.Cancel():
                reply, self._reply, self._run, self._timer_ms = self._reply, None, None, math.inf
                if reply:
                    error = reply.exception() if reply.done() else None
                    self._cancellation.cancel()
                    device.report_failure(error or "too slow")

    def _next_event(self) -> Observation:
        if self._run:
            if computed := self._compute(self._run):
                self._run = None
                return computed
        elif self._reply:
            wait([self._reply], max(self._timer_ms - now_ms(), 0.0) / 1e3)
        if self._reply and self._reply.done():
            reply, self._reply = self._reply, None
            return self._read_reply(reply)
        self._timer_ms = math.inf
        if not self._run:
            self._lap("wait")
        return frame.TimeUp()

    def _read_reply(self, reply: Future[Inference]) -> frame.Replied | frame.Failed:
        if error := reply.exception():
            self._device.report_failure(error)
            self._lap("wait")
            return frame.Failed()
        (outputs, exchange), model = reply.result(), self._model
        if outputs.features is None and model.heads.taught and model.manifest.task.has_classes:
            self._device.report_failure("it gives no features")  # Lessons would not hold.
            return frame.Failed()
        self._predictions[self._sent] = model.read(self._sent.level, outputs)
        self._stages_ms |= {"network": exchange.network_ms, "cloud": exchange.server_ms}
        self._device.report_answer()
        return frame.Replied(exchange)

    def _compute(self, run: frame.Run) -> frame.Computed | None:
        """None if a reply or the timer came first."""
        plan, network = run.choice.plan, run.choice.plan.level.network
        pixels = self._image.pixels(network)
        if run.resize_ms:
            self._lap("preprocess")
        end = Activations(0, pixels)
        if plan.point:
            start = self._cut if run.from_cut else network.frame(pixels)
            # A run that nothing can overtake waits for its turn on the engine without polling.
            interrupt = self._overtaken if self._reply or self._timer_ms < math.inf else None
            stop = plan.point if plan.codec else None
            end = self._engine.run(
                start, plan.schedule, stop, network=network.name, interrupt=interrupt
            )
        if (plan.point and end is start) or self._has_reply():
            self._lap(run.stage)
            return None
        if plan.codec:
            self._lap(run.stage)
            self._sent, self._cut = plan, end
            self._packet = Packets(self._model.manifest).write(plan.flat, pixels, end)
            self._lap("encode")
            return frame.Computed(size=len(self._packet))
        self._predictions[plan] = prediction = self._model.read(plan.level, end)
        self._lap(run.stage)
        return self._judged(plan, _margin(prediction)) if run.judged else frame.Computed()

    def _judged(self, plan: Plan, margin: float) -> frame.Computed:
        """A cheaper first level, which a deadline forces, is charged only once the frame ends."""
        budget, usual, admitted = self._device.budget, self._strategy.usual, True
        if budget and plan == usual.plan:
            cascade = usual.cascades[-1]
            admitted = budget.admit(cascade, margin)
            self._charged = plan.cost + admitted * cascade.second.cost
        return frame.Computed(margin=margin, over_budget=not admitted)

    def _has_reply(self) -> bool:
        return bool(self._reply and self._reply.done() and not self._reply.exception())

    def _overtaken(self) -> bool:
        return self._has_reply() or now_ms() >= self._timer_ms

    def _lap(self, stage: str) -> float:
        earlier, self._lap_ms = self._lap_ms, now_ms()
        self._stages_ms[stage] = self._stages_ms.get(stage, 0.0) + self._lap_ms - earlier
        return self._lap_ms - earlier


def _margin(prediction: Prediction) -> float:
    """Unknown and doubtful answers rank below all others, and among themselves by their margin."""
    if prediction.unknown or prediction.doubtful:
        return float(prediction.task.margin(prediction.logits)) - 2
    return prediction.margin
