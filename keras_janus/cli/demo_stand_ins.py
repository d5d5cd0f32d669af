"""The demo's stand-ins: a link that follows a trace, and a slower device."""

import asyncio
import contextlib
import threading
import time
from dataclasses import replace
from typing import Any, Self

from keras_janus.core.clock import now_ms
from keras_janus.core.geometry import Activations
from keras_janus.core.profile import Profile
from keras_janus.edge.client import Client
from keras_janus.edge.estimates import BYTES_PER_MS_PER_MBPS
from keras_janus.evaluation.trace import Trace
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.profiles import edge_engine

_POLL_MS = 10.0


class ThrottlingProxy:
    """Forwards to `port` on loopback. All connections share the uplink's rate; replies are only
    delayed, by half the round trip as requests are.
    """

    def __init__(self, port: int, trace: Trace) -> None:
        self._target, self._trace, self._ready = port, trace, threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def play(self, trace: Trace) -> None:
        self._trace = trace

    def __enter__(self) -> Self:
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._uplink = asyncio.Lock()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0, limit=2**20)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._ready.set()
        await self._stop.wait()
        server.close()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.ExitStack() as stack:
            stack.callback(writer.transport.abort)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            stack.callback(far_writer.transport.abort)
            pumps = [
                asyncio.ensure_future(self._pump(reader, far_writer, throttled=True)),
                asyncio.ensure_future(self._pump(far_reader, writer, throttled=False)),
            ]
            for pump in pumps:
                stack.callback(pump.cancel)
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, throttled: bool
    ) -> None:
        def deliver(data: bytes) -> None:
            if not writer.is_closing():
                writer.write(data)

        due = 0.0
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if throttled:
                    await self._transmit(len(data), reader)
                delay = self._trace.rtt_at(now_ms()) / 2e3
                due = max(due + 1e-6, self._loop.time() + delay)  # Bytes never overtake.
                self._loop.call_at(due, deliver, data)
            await asyncio.sleep(max(due - self._loop.time(), 0) + 0.005)

    async def _transmit(self, size: float, sender: asyncio.StreamReader) -> None:
        async with self._uplink:
            while size > 0:
                started = now_ms()
                rate = self._trace.mbps_at(started) * BYTES_PER_MS_PER_MBPS
                await asyncio.sleep(min(size / rate if rate else _POLL_MS, _POLL_MS) / 1e3)
                size -= (now_ms() - started) * rate
                if sender.exception() or sender.at_eof():
                    raise ConnectionResetError


def slowed_client(*args: Any, slowdown: float, **kwargs: Any) -> Client:
    """A client whose stages last `slowdown` times what this machine's profile says, by sleeping."""

    def load_engine(*args: Any, **kwargs: Any) -> tuple[Engine, Profile]:
        engine, profile = edge_engine(*args, **kwargs)
        slowed = replace(profile, stages=profile.slowed(slowdown).stages)
        return _SlowedEngine(engine, slowed), slowed

    return Client(*args, **kwargs, load_engine=load_engine)


class _SlowedEngine(Engine):
    def __init__(self, engine: Engine, profile: Profile) -> None:
        super().__init__(engine.name, engine.models)
        self._profile = profile

    def run(self, *args: Any, **kwargs: Any) -> Activations:
        due_ms = now_ms()

        def dawdle(kind: str, tokens: int) -> None:
            nonlocal due_ms
            whole = f"variant {kwargs.get('network')}"
            due_ms += self._profile.stage_ms(whole if kind == "whole" else kind, tokens)
            time.sleep(max(due_ms - now_ms(), 0) / 1e3)

        return super().run(*args, **kwargs, on_stage=dawdle)
