"""The device's side of Janus: every frame is planned, and every frame gets an answer."""

import logging
import os
import threading
from pathlib import Path
from typing import Self

from keras_janus.bundle.calibration import open_packets, read_accuracy
from keras_janus.bundle.folder import Bundle
from keras_janus.codecs.registry import FITTED_STEPS
from keras_janus.core.activations import Activations
from keras_janus.core.clock import Stopwatch, check_deadline
from keras_janus.edge.connection import ConfigurationError, Connections
from keras_janus.edge.remote import Remote, ServerInfo
from keras_janus.edge.result import Result
from keras_janus.edge.uplink import Uplink
from keras_janus.media.images import ImageSource
from keras_janus.media.inputs import input_pixels
from keras_janus.planning.controller import FALLBACKS, Controller
from keras_janus.planning.options import Menu, Rules, build_menu
from keras_janus.planning.scheduler import Choice, Scheduler
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.runtime.profiler import edge_profile
from keras_janus.wire.protocol import TOKEN_VARIABLE

logger = logging.getLogger("keras_janus")


class Client:
    """Classifies on this device, with a server's help where that is better. Needs no TensorFlow.

    It is safe across threads. A server that is down, slow or overloaded never raises; a wrong
    token, certificate or model raises a `ValueError`.

    Args:
        bundle: The folder of a bundle, or of its device copy.
        server: The URL of `keras-janus serve`. Without one, everything runs on the edge.
        deadline_ms: The time allowed from the call to its answer. Without one, nothing is pruned.
        policy: "adaptive" takes the most accurate plan that meets the deadline; "janus" takes the
            one with the least alpha, as the paper does.
        point: Forces the split point.
        alpha: Forces the paper's schedule at this level.
        fallback: With "race", the edge starts on a frame at the last moment at which it can still
            be in time. With "on_failure", only after an error or a long silence.
        min_agreement: Rules out plans that agree with the unpruned model on less than this share
            of images, even if the frame is then late.
        allow_images: False rules out sending the image itself.
        token: The server's bearer token; by default `$KERAS_JANUS_TOKEN`.
        ca_file: The authority to trust for an https server, in place of the system's.
        threads: LiteRT's threads; by default one a core, up to eight.
        codec: Forces the token codec: "quant", or the lossless "float32" or "lzw".
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        server: str | None = None,
        *,
        deadline_ms: float | None = None,
        policy: str = "adaptive",
        point: int | None = None,
        alpha: float | None = None,
        fallback: str = "race",
        min_agreement: float | None = None,
        allow_images: bool = True,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        codec: str | None = None,
    ) -> None:
        self._deadline_ms = check_deadline(deadline_ms)
        if fallback not in FALLBACKS:
            raise ValueError(f"`fallback` must be in {FALLBACKS}. Received: fallback={fallback!r}")
        self._rules = Rules(policy, point, alpha, min_agreement, allow_images, codec)
        self._race, self._alone = fallback == "race", server is None
        self._bundle = Bundle.open(bundle)
        self._manifest = manifest = self._bundle.manifest
        # Read once, since calibrating the folder again replaces its files.
        self._accuracy = read_accuracy(self._bundle)
        self._unhurried = self._menu().options[0].plan
        if server is None and point not in (None, manifest.geometry.edge_only):
            logger.warning("There is no server, so point=%s runs wholly on the edge", point)
        if min_agreement is not None and not self._bundle.has("calibration"):
            logger.warning(
                "%s is not calibrated, so `min_agreement` goes by ViT-B's figures on ImageNet. "
                "`keras-janus calibrate` measures this model's.",
                bundle,
            )
        token = token or os.environ.get(TOKEN_VARIABLE)
        authority = None if ca_file is None else os.fspath(ca_file)
        connections = None if server is None else Connections(server, token, authority)
        self._engine = self._open_engine(self._bundle.file("edge"), threads)
        self._lock = threading.Lock()
        self._controller: Controller | None = None
        self._uplink: Uplink | None = None
        self._closed = False
        if connections or deadline_ms is not None:
            controller = self._get_controller()
            if connections:
                self._connect(Remote(connections, manifest), controller)

    def classify(self, image: ImageSource, *, deadline_ms: float | None = None) -> Result:
        """Answers one frame.

        Args:
            image: A path, encoded bytes, a PIL image or a uint8 RGB array. A video model takes
                one clip: an array of frames, or a video, whose middle clip is used.
            deadline_ms: The deadline of this frame alone.
        """
        if self._closed:
            raise ValueError("This client is closed")
        deadline_ms = check_deadline(deadline_ms) or self._deadline_ms
        if self._uplink:
            self._uplink.raise_if_misconfigured()
        planned = self._uplink is not None or deadline_ms is not None
        watch, manifest = Stopwatch(deadline_ms), self._manifest
        controller = self._get_controller() if planned else None
        pixels = input_pixels(image, manifest.preprocessing, manifest.image_shape)
        frame = Activations(0, manifest.preprocessing.normalize(pixels))
        watch.lap("preprocess")
        if controller is None:
            logits = self._engine.run(frame, self._unhurried.schedule).values
            watch.lap("edge")
            return Result.of(watch, manifest.labels, logits, self._unhurried)

        budget_ms = watch.left_ms
        with self._lock:
            choice = controller.choose(budget_ms)
        plan = choice.plan
        if self._uplink:
            self._uplink.probe_if_due(choice, budget_ms)
        watch.lap("plan")
        cut = self._engine.run(frame, plan.schedule, plan.point)
        edge_ms = watch.lap("edge")
        packet = self._packets.write(plan, pixels, cut) if plan.codec else b""
        edge_ms += watch.lap("encode") if plan.codec else 0.0
        with self._lock:
            if plan.point:
                controller.computed(choice.edge_ms, edge_ms)
            else:
                controller.idled()
        if self._uplink is None or plan.codec is None:
            return Result.of(watch, manifest.labels, cut.values, plan)
        return self._send_or_finish(self._uplink, controller, watch, choice, cut, packet)

    def close(self) -> None:
        """Closes the connections. Frames that are on their way are finished on the edge."""
        self._closed = True
        if self._uplink:
            self._uplink.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_or_finish(
        self,
        uplink: Uplink,
        controller: Controller,
        watch: Stopwatch,
        choice: Choice,
        cut: Activations,
        packet: bytes,
    ) -> Result:
        with self._lock:
            fallback = controller.fallback(choice, watch.left_ms)
        rescue, labels = fallback.rescue, self._manifest.labels
        useful_ms = max(fallback.wait_ms + 2 * rescue.edge_ms, watch.left_ms or 0.0)
        call = uplink.send(packet, useful_ms)
        try:
            call.wait(fallback.wait_ms)
            if isinstance(call.error, ConfigurationError):
                raise call.error
            if not call.succeeded():
                if call.error:  # An early failure leaves time for a better plan.
                    with self._lock:
                        rescue = controller.rescue(choice, watch.left_ms)
                watch.lap("wait")
                own = self._engine.run(cut, rescue.plan.schedule, interrupt=call.succeeded)
                own_ms = watch.lap("fallback")
                if own.point == rescue.plan.point and not call.succeeded():
                    if isinstance(call.error, ConfigurationError):
                        raise call.error
                    uplink.unanswered(call.error or "too slow")
                    with self._lock:
                        controller.computed(rescue.edge_ms, own_ms)
                    return Result.of(
                        watch, labels, own.values, choice.plan, "edge", len(packet), rescue.plan
                    )
        finally:
            call.cancel()
        logits, exchange, server_ms = call.future.result()
        uplink.answered(choice, exchange)
        watch.stages_ms |= {"network": exchange.network_ms, "cloud": server_ms}
        return Result.of(watch, labels, logits, choice.plan, "cloud", len(packet))

    def _menu(self, fitted_codecs: bool = False) -> Menu:
        accuracy = self._accuracy if fitted_codecs else self._accuracy.without(FITTED_STEPS)
        menu = build_menu(self._manifest.geometry, self._manifest.schedule, accuracy, self._rules)
        return Menu(menu.local, menu.local) if self._alone else menu

    def _get_controller(self) -> Controller:
        with self._lock:
            if self._controller is None:
                self._profile = profile = edge_profile(self._bundle, self._engine)
                # Until the server has published its own profile, this one stands in.
                scheduler = Scheduler(self._manifest.geometry, self._menu(), profile, profile)
                insured = self._rules.policy == "adaptive"
                self._controller = Controller(scheduler, race=self._race, insured=insured)
            return self._controller

    def _open_engine(self, path: Path, threads: int | None) -> EdgeEngine:
        return EdgeEngine(path, self._manifest.geometry, threads)

    def _connect(self, remote: Remote, controller: Controller) -> None:
        self._packets = open_packets(self._bundle)
        self._uplink = Uplink(remote, controller, self._lock, self._scheduler_for)
        self._uplink.probe()
        try:
            self._uplink.raise_if_misconfigured()
        except ConfigurationError:
            self.close()
            raise

    def _scheduler_for(self, server: ServerInfo) -> Scheduler:
        ours = self._packets.tables_hash
        if ours != server.tables_hash:
            logger.warning(
                "This bundle and the server have different codec tables (%.12s and %.12s), so the "
                "uncalibrated codec is used. `calibrate --device-out` refreshes a device copy.",
                ours,
                server.tables_hash,
            )
        menu = self._menu(fitted_codecs=ours == server.tables_hash)
        return Scheduler(self._manifest.geometry, menu, self._profile, server.profile)
