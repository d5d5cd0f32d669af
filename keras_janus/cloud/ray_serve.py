"""The server as a Ray Serve application. A Serve config file imports `build`."""

import asyncio
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ray import serve, util
from ray.serve._private import replica
from ray.serve.context import _get_global_client
from starlette.types import ASGIApp

from keras_janus.cloud.server import Routes
from keras_janus.cloud.settings import (
    DRAIN_SECONDS,
    Settings,
    check_machine,
    environment_token,
    is_loopback,
    listed,
    required_token,
)

DEPLOYMENT = "janus"
DEFAULT_THREADS = 2
_CLUSTER_SETTINGS = {"host", "port", "tls_cert", "tls_key", "ray_address"}
# Ray lets these past a replica's full queue, so that the replica itself answers 503 at once and
# still answers probes. A request that waited in Ray would not have that time counted as spent.
_SPARE_REQUESTS = 8
_TARGET_REQUESTS = 2  # In hand at each replica: one running, and the next.


def build(args: dict[str, Any]) -> Any:
    """The application for a config file's `args`: `bundle`, and flags of `keras-janus serve`."""
    flags = {field.name for field in fields(Settings)} - _CLUSTER_SETTINGS
    if args.keys() - flags != {"bundle"}:
        raise ValueError(
            f"`args` needs `bundle`, and may have {sorted(flags)}. The address and TLS go under "
            f"`http_options`. Received: {sorted(args)}"
        )
    settings = Settings(**{name: args[name] for name in args.keys() & flags})
    folders = listed(args["bundle"])
    if not folders or not all(isinstance(folder, str | Path) for folder in folders):
        raise ValueError(
            f"`bundle` must be a folder or a list of them. Received: bundle={args['bundle']!r}"
        )
    return application([Path(folder) for folder in folders], settings)


def application(folders: Sequence[Path], settings: Settings) -> Any:
    """Every node that may hold a replica needs the bundles at these paths."""
    threads = settings.threads or DEFAULT_THREADS
    fewest, most = settings.fewest_replicas, settings.most_replicas
    scaling: dict[str, Any] = {"num_replicas": fewest}
    if most > fewest:
        limits = {"min_replicas": fewest, "max_replicas": most}
        target = {"target_ongoing_requests": max(_TARGET_REQUESTS, settings.workers or 0)}
        # Devices back off from a busy server within seconds, so Ray's half minute is too slow.
        haste = {"upscale_delay_s": 3, "look_back_period_s": 5, "metrics_interval_s": 1}
        scaling = {"autoscaling_config": limits | target | haste}
    deployment = serve.deployment(
        name=DEPLOYMENT,
        ray_actor_options={"num_cpus": threads, "num_gpus": settings.replica_gpus or 0},
        max_ongoing_requests=settings.max_queue + _SPARE_REQUESTS,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
        **scaling,
    )(serve.ingress()(_Replica))
    settings = replace(settings, threads=threads)
    return deployment.bind([folder.absolute() for folder in folders], settings, environment_token())


class _Replica:
    def __init__(self, folders: Sequence[Path], settings: Settings, token: str | None) -> None:
        token = token or required_token(proxy_options()["host"], settings.no_auth)
        keep_replica_on_loopback()
        check_machine(threads=settings.threads, workers=settings.workers)
        self._routes = routes = Routes(folders, settings, token)
        # A scrape reaches any one replica. Unlabelled, its counters would seem to jump about.
        routes.service.metrics.labels["replica"] = serve.get_replica_context().replica_id.unique_id

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._routes.app

    async def reload(self) -> list[tuple[int, str]]:
        """Reads this replica's bundles again, while it serves."""
        return await asyncio.to_thread(self._routes.reload)


# Below is every private name of Ray that we use. Each stands in for something that Ray lacks.

# The arguments of `ray.init` that start a node on loopback.
LOOPBACK_NODE: dict[str, Any] = {"_node_ip_address": "127.0.0.1"}


def proxy_options() -> dict[str, Any]:
    """Where the cluster's proxies really listen."""
    client: Any = _get_global_client()
    return client.get_serve_details()["http_options"]


def keep_replica_on_loopback() -> None:
    """Once a replica is built, Ray opens a port for calls between deployments on every interface.
    A node that is on loopback must not be reachable that way.
    """
    node, module = util.get_node_ip_address(), vars(replica)
    if is_loopback(node) and (add_port := module.get("add_port_to_grpc_server")):
        host = f"[{node}]" if ":" in node else node
        module["add_port_to_grpc_server"] = lambda server, address: add_port(
            server, address.replace("[::]", host)
        )
