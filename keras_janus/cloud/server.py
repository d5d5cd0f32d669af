"""Running the application on uvicorn, in this process or in one of its own."""

import contextlib
import logging
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from keras_janus.cloud import limits
from keras_janus.cloud.app import create_app
from keras_janus.cloud.catalog import Catalog, check_bundles
from keras_janus.cloud.service import Service
from keras_janus.cloud.settings import DRAIN_SECONDS, Settings, check_machine, required_token
from keras_janus.core.terminal import printable

logger = logging.getLogger("keras_janus")


def serve(folders: Sequence[Path], settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT, then finishes the requests in hand. SIGHUP reloads."""
    token = required_token(settings.host, settings.no_auth)
    check_machine(threads=settings.threads, workers=settings.workers)
    check_bundles(folders, settings)
    hangups = Hangups()
    with limits.bind(settings.host, settings.port) as listener:
        catalog = Catalog(folders, settings)
        service = Service(settings.max_queue, settings.max_batch)
        server = http_server(create_app(catalog, service, settings, token), listener, settings)
        # uvicorn raises the signal again once it has drained, which would kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(server.config.backlog)
        if len(folders) > 1:
            for version, (folder, model) in enumerate(zip(folders, catalog.models, strict=True), 1):
                logger.info("Version %d, from %r, is %s", version, str(folder), str(model))
            del model  # A reload must be able to free it.
        url = url_of(settings.host, listener.getsockname()[1], bool(settings.tls_cert))
        engine = catalog.models[0].profile.engine
        logger.info("Serving %s on the %s engine at %s", settings.name, engine, url)
        with hangups.calling(lambda: reload(catalog, service)):
            server.run([listener])
        service.close()


def reload(catalog: Catalog, service: Service) -> list[tuple[int, str]]:
    report = catalog.reload()
    failed = any(level > logging.INFO for level, _ in report)
    service.metrics.reloads.labels("failed" if failed else "done").inc()
    return report


class Hangups:
    """Keeps each SIGHUP from now on, so that one which comes while a model loads is not fatal."""

    def __init__(self) -> None:
        self._pending: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Safe in a signal handler.
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: self._pending.put(True))

    @contextlib.contextmanager
    def calling(self, reload: Callable[[], Iterable[tuple[int, str]]]) -> Iterator[None]:
        """Within the block, a thread answers each by calling `reload` and logging its lines."""

        def answer() -> None:
            while self._pending.get():
                for level, line in reload():
                    with contextlib.suppress(OSError):  # A terminal that closes sends SIGHUP too.
                        logger.log(level, "%s", printable(line))

        thread = threading.Thread(target=answer, name="reload", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._pending.put(False)
            thread.join(DRAIN_SECONDS)


def http_server(app: ASGIApp, listener: limits.Listener, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        listener.watching(app),
        loop="asyncio",  # uvloop would go round the listener's `accept`.
        http="h11",
        ws="none",
        proxy_headers=False,
        log_level="error",  # Anyone could flood the log with its warnings of malformed requests.
        access_log=False,
        server_header=False,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    return uvicorn.Server(config)


def url_of(host: str, port: int, secure: bool) -> str:
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class ServerProcess:
    """`keras-janus serve` with these flags, from when it is ready until the block ends.

    It is for the demo, tests and benchmarks.
    """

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
