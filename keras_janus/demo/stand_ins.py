"""Stand-ins for a second machine: a server process on loopback, and a slower device."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from keras_janus.core.activations import Activations
from keras_janus.core.clock import now_ms
from keras_janus.core.profile import Profile
from keras_janus.core.schedule import Schedule
from keras_janus.edge.client import Client
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.runtime.profiler import edge_profile


class ServerProcess:
    """`keras-janus serve` with these flags, from when it is ready until the block ends."""

    def __init__(self, bundle: Path, *flags: str, port: int = 0, **environment: str) -> None:
        command = [sys.executable, "-m", "keras_janus", "serve", str(bundle), "--port", str(port)]
        self.process = subprocess.Popen(
            [*command, *flags], stderr=subprocess.PIPE, text=True, env=os.environ | environment
        )
        assert self.process.stderr is not None
        self.log: deque[str] = deque(maxlen=200)
        for line in self.process.stderr:
            self.log.append(line)
            if match := re.search(r"^Serving .* at (\S+:(\d+))$", line):
                self.url, self.port = match[1], int(match[2])
                break
        else:
            self.process.wait()
            raise OSError(f"The server did not start: {''.join(self.log).strip()}")
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


class SlowedClient(Client):
    """A client whose stages last `slowdown` times what this machine's profile says, by sleeping."""

    def __init__(self, *args: Any, slowdown: float, **kwargs: Any) -> None:
        self._slowdown = slowdown
        super().__init__(*args, **kwargs)

    def _open_engine(self, path: Path, threads: int | None) -> EdgeEngine:
        engine = _SlowedEngine(path, self._manifest.geometry, threads)
        engine.pace = edge_profile(self._bundle, engine).slowed(self._slowdown)
        unpruned_ms = engine.pace.cumulative_ms(self._manifest.schedule, engine.geometry)[-1]
        engine.name = f"litert-slowed-to-{unpruned_ms:.1f}ms"
        return engine


class _SlowedEngine(EdgeEngine):
    pace: Profile | None = None

    def run(
        self,
        state: Activations,
        schedule: Schedule,
        stop: int | None = None,
        *,
        on_stage: Callable[[str, int], None] | None = None,
        **hooks: Any,
    ) -> Activations:
        due_ms = now_ms()

        def dawdle(kind: str, tokens: int) -> None:
            nonlocal due_ms
            if self.pace:
                due_ms += self.pace.stage_ms(kind, tokens)
                time.sleep(max(due_ms - now_ms(), 0) / 1e3)
            if on_stage:
                on_stage(kind, tokens)

        return super().run(state, schedule, stop, on_stage=dawdle, **hooks)
