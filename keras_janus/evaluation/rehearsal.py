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

from keras_janus.edge.client import Client
from keras_janus.edge.engine import EdgeEngine
from keras_janus.planning.activations import Activations
from keras_janus.planning.schedule import Schedule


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
    """A client whose blocks take `slowdown` times as long, by sleeping after each stage."""

    def __init__(self, *args: Any, slowdown: float, **kwargs: Any) -> None:
        self._slowdown = slowdown
        super().__init__(*args, **kwargs)

    def _open_engine(self, path: Path, threads: int | None) -> EdgeEngine:
        engine = _SlowedEngine(path, self._manifest.geometry, threads)
        engine.slowdown, engine.name = self._slowdown, f"litert-slowed-{self._slowdown:g}"
        return engine


class _SlowedEngine(EdgeEngine):
    slowdown = 1.0

    def run(
        self,
        state: Activations,
        schedule: Schedule,
        stop: int | None = None,
        *,
        on_stage: Callable[[str, int], None] | None = None,
        **hooks: Any,
    ) -> Activations:
        resumed = time.perf_counter()

        def dawdle(kind: str, tokens: int) -> None:
            nonlocal resumed
            time.sleep((time.perf_counter() - resumed) * (self.slowdown - 1))
            if on_stage:
                on_stage(kind, tokens)
            resumed = time.perf_counter()

        return super().run(state, schedule, stop, on_stage=dawdle, **hooks)
