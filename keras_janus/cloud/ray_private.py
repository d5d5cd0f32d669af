"""Every private name of Ray that we use. Each stands in for a setting or a call that Ray lacks."""

from typing import Any

from ray import util
from ray.serve._private import replica
from ray.serve.context import _get_global_client

from keras_janus.cloud.settings import is_loopback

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
