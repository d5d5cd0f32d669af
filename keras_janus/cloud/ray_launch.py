"""Running the Ray Serve application from one command, on a cluster of its own or a given one."""

import contextlib
import importlib.util
import logging
import os
import signal
import site
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_janus.cloud.catalog import check_bundles
from keras_janus.cloud.limits import IDLE_SECONDS, bind
from keras_janus.cloud.server import Hangups, url_of
from keras_janus.cloud.settings import Settings, check_machine, required_token
from keras_janus.core.files import cache_folder
from keras_janus.core.threads import resolve_threads

logger = logging.getLogger("keras_janus")

_APPLICATION = "keras-janus"
# Bodies are small and short-lived. Ray would set aside 30% of the memory.
_OBJECT_STORE_BYTES = 2**28


def serve(folders: Sequence[Path], settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT, then drains and removes the replicas. SIGHUP reloads."""
    required_token(settings.host, settings.no_auth)
    address, most = settings.ray_address, settings.most_replicas
    if address is None:
        check_machine(threads=settings.threads, workers=settings.workers, replicas=most)
    check_bundles(folders, settings)
    if settings.tls_cert and not settings.tls_key:
        raise ValueError(f"On Ray, --tls-cert needs --tls-key. Received only {settings.tls_cert}")
    if importlib.util.find_spec("ray") is None:
        raise ImportError("Replicas need Ray Serve. Install keras-janus with its `ray` extra.")
    if address is None or settings.port == 0:
        with bind(settings.host, settings.port) as listener:
            settings = replace(settings, port=listener.getsockname()[1])
    if address is None:
        threads = settings.threads or max(resolve_threads(None) // most, 1)
        settings, cluster = replace(settings, threads=threads), local_cluster(threads * most)
    else:
        cluster = _joined_cluster(address)
    hangups = Hangups()
    with cluster:
        _run(folders, settings, hangups)


@contextlib.contextmanager
def local_cluster(cpus: int) -> Iterator[str]:
    """Starts a Ray that listens and talks on loopback only, and yields its address.

    It changes the process's environment, and must come before the first `import ray`.
    """
    with tempfile.TemporaryDirectory(prefix="kj-") as home:
        # Even with usage statistics off, Ray asks three clouds' metadata services where it runs,
        # unless it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            KERAS_JANUS_CACHE=str(cache_folder()),
            PYTHONUSERBASE=site.getuserbase(),
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_worker_niceness="0",  # Ray would give the replicas a batch job's low priority.
            RAY_AUTH_MODE="token",  # Ray's own ports run any code that they are sent.
            # On any system, this keeps Ray from swapping 127.0.0.1 for an outside address.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        import ray

        from keras_janus.cloud.ray_serve import LOOPBACK_NODE

        logger.info("Starting Ray on this machine")
        try:
            context = ray.init(
                address="local",
                num_cpus=cpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **LOOPBACK_NODE,
            )
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _joined_cluster(address: str) -> Iterator[str]:
    import ray

    logger.info("Joining the Ray cluster at %s", address)
    with ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False):
        yield address


def _run(folders: Sequence[Path], settings: Settings, hangups: Hangups) -> None:
    import ray
    from ray import serve as ray_serve

    from keras_janus.cloud.ray_serve import application, proxy_options

    # Another cluster may yet grow, but this one would wait for the GPUs for ever.
    gpus = ray.cluster_resources().get("GPU", 0)
    needed = settings.fewest_replicas * (settings.replica_gpus or 0)
    if settings.ray_address is None and needed > gpus:
        raise ValueError(f"The replicas need {needed:g} GPUs. Ray finds {gpus:g}.")
    options = {
        "host": settings.host,
        "port": settings.port,
        "keep_alive_timeout_s": IDLE_SECONDS,
        "ssl_certfile": settings.tls_cert and str(settings.tls_cert.absolute()),
        "ssl_keyfile": settings.tls_key and str(settings.tls_key.absolute()),
    }
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    for number in (signal.SIGTERM, signal.SIGINT):  # A background job starts with SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    try:
        ray_serve.start(http_options=options)
        proxy = proxy_options()  # Where Serve was running already, it keeps its own options.
        if settings.tls_cert and not proxy.get("ssl_certfile"):
            raise ValueError("Ray Serve already runs on this cluster, and without TLS")
        try:
            logger.info("Waiting for %d replicas", settings.fewest_replicas)
            replica_settings = replace(settings, tls_cert=None, tls_key=None)
            replicas = ray_serve.run(application(folders, replica_settings), name=_APPLICATION)
            url = url_of(proxy["host"], proxy["port"], bool(proxy.get("ssl_certfile")))
            logger.info("Serving %s on Ray Serve at %s", settings.name, url)
            with hangups.calling(lambda: _reload(replicas)):
                while True:
                    time.sleep(1)  # A signal that another thread receives does not end a sleep.
        finally:
            ray_serve.delete(_APPLICATION)
    except KeyboardInterrupt:
        pass
    except (RuntimeError, ray.serve.exceptions.RayServeException) as error:
        cause = str(error).strip().splitlines()[-1]  # Ray puts a replica's traceback before it.
        raise OSError(f"Ray Serve could not start the server: {cause}") from error


def _reload(replicas: Any) -> list[tuple[int, str]]:
    """Reloads every replica, and returns each distinct line of their reports."""
    try:
        reports = replicas.broadcast("reload").results(return_exceptions=True)
    except Exception as error:  # Such as there being no replica just now.
        reports = [error]
    lines: list[tuple[int, str]] = []
    for report in reports:
        failed = isinstance(report, BaseException)
        lines += [(logging.WARNING, f"A replica did not reload: {report!r}")] if failed else report
    return list(dict.fromkeys(lines))
