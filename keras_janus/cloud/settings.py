"""What a server is told, and the rule on who may reach it."""

import ipaddress
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from keras_janus.cloud.engines import check_engine
from keras_janus.wire.protocol import TOKEN_VARIABLE


@dataclass(frozen=True)
class Settings:
    """The flags of `keras-janus serve`."""

    host: str = "127.0.0.1"
    port: int = 8000
    name: str = "vit"
    engine: str = "auto"
    threads: int | None = None
    max_queue: int = 32
    max_batch: int = 8
    no_auth: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        check_model_name(self.name)
        check_engine(self.engine)
        _check_counts(max_queue=self.max_queue, max_batch=self.max_batch)
        optional = {"threads": self.threads, "workers": self.workers}
        _check_counts(**{name: count for name, count in optional.items() if count is not None})
        if not isinstance(self.no_auth, bool):  # A config file's "false" would count as true.
            raise ValueError(f"`no_auth` must be true or false. Received: {self.no_auth!r}")
        _check_tls(self.tls_cert, self.tls_key)


@dataclass(frozen=True)
class Fleet:
    """The replicas on Ray Serve. With `max_replicas`, their number follows the load."""

    replicas: int = 1
    max_replicas: int | None = None
    replica_gpus: float = 0

    def __post_init__(self) -> None:
        _check_counts(replicas=self.replicas, max_replicas=self.most)
        if self.most < self.replicas:
            raise ValueError(
                f"`max_replicas` must be at least `replicas`, {self.replicas}. "
                f"Received: max_replicas={self.max_replicas}"
            )

    @property
    def most(self) -> int:
        return self.replicas if self.max_replicas is None else self.max_replicas


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"`{name}` must be a positive integer. Received: {name}={count!r}")


def check_model_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII)):
        raise ValueError(f"A model name has letters, digits, '_', '.' and '-'. Received: {name!r}")


def environment_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"{TOKEN_VARIABLE} must be printable ASCII, or no client could send it")
    return token or None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def required_token(host: str, no_auth: bool) -> str | None:
    """The environment's bearer token. Raises if `host` would be open to others without one."""
    token = environment_token()
    if not (token or is_loopback(host) or no_auth):
        raise ValueError(
            f"Other machines can reach {host!r}. Set {TOKEN_VARIABLE} to a bearer token, "
            "or pass --no-auth to serve anyone."
        )
    return token


def _check_tls(certificate: Path | None, key: Path | None) -> None:
    if certificate is None:
        if key is not None:
            raise ValueError(f"--tls-key needs --tls-cert. Received only {key}")
        return

    def refuse_to_prompt() -> str:
        raise ValueError(f"The key {key or certificate} has a passphrase. Give one without.")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_to_prompt)
    except OSError as error:
        raise ValueError(
            f"Cannot load the certificate {certificate} with the key {key}: {error}"
        ) from error
