"""What a server is told, and the rule on who may reach it."""

import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_janus.core.checks import non_negative_number, positive_integer
from keras_janus.runtime.protocol import TOKEN_VARIABLE
from keras_janus.runtime.registry import RUNTIMES

ENGINES = ("auto", "keras", *RUNTIMES)
DRAIN_SECONDS = 30
_MAX_COUNT = 1_000_000
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_ORIGIN = r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?"


@dataclass(frozen=True)
class Settings:
    """The flags of `keras-janus serve`. Any of the last four puts it on Ray Serve."""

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
    cors_origin: Sequence[str] = ()
    provider: Sequence[str] = ()
    replicas: int | None = None
    max_replicas: int | None = None
    replica_gpus: float | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        """Checks types too, since the values may come from a Ray config file."""
        if not (isinstance(self.name, str) and re.fullmatch(_NAME, self.name)):
            raise ValueError(
                f"A model name has letters, digits, '_', '.' and '-'. Received: {self.name!r}"
            )
        if self.engine not in ENGINES:
            raise ValueError(f"`engine` must be in {ENGINES}. Received: engine={self.engine!r}")
        for name in ("max_queue", "max_batch", "threads", "workers", "replicas", "max_replicas"):
            if getattr(self, name) is not getattr(Settings, name):  # Not left at its default.
                positive_integer(name, getattr(self, name), _MAX_COUNT)
        non_negative_number("replica_gpus", self.replica_gpus or 0)
        if self.fewest_replicas > self.most_replicas:
            raise ValueError(
                f"`max_replicas` must be at least `replicas`, {self.replicas}. "
                f"Received: max_replicas={self.max_replicas}"
            )
        if not isinstance(self.no_auth, bool):  # "false" would count as true.
            raise ValueError(f"`no_auth` must be true or false. Received: {self.no_auth!r}")
        object.__setattr__(self, "cors_origin", tuple(map(_origin, listed(self.cors_origin))))
        object.__setattr__(self, "provider", tuple(map(str, listed(self.provider))))
        _check_tls(self.tls_cert, self.tls_key)

    @property
    def fewest_replicas(self) -> int:
        return self.replicas or 1

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.fewest_replicas


def check_machine(**counts: int | None) -> None:
    """Refuses more threads or copies than this machine could make any use of."""
    most = max(4 * (os.cpu_count() or 1), 16)
    for name, count in counts.items():
        if count is not None and count > most:
            raise ValueError(
                f"`{name}` must be at most {most} on this machine of {os.cpu_count()} cores. "
                f"Received: {name}={count}"
            )


def listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]  # A config file may give just one.


def _origin(url: object) -> str:
    """`url` as a browser spells it in its Origin header."""
    if url == "*":
        return "*"
    spelt = re.fullmatch(_ORIGIN, url.lower()) if isinstance(url, str) else None
    if not spelt:
        raise ValueError(
            "`cors_origin` must be `*` or a page's origin with no path, such as "
            f"https://example.com or http://localhost:8080. Received: cors_origin={url!r}"
        )
    scheme, host, port = spelt.groups()
    usual = port in (None, {"http": ":80", "https": ":443"}.get(scheme))
    return f"{scheme}://{host}{'' if usual else port}"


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
    import ssl  # Here, since `info` and `export` import this module too.

    def refuse_to_prompt() -> str:
        raise ValueError(f"The key {key or certificate} has a passphrase. Give one without.")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_to_prompt)
    except OSError as error:
        raise ValueError(
            f"Cannot load the certificate {certificate} with the key {key}: {error}"
        ) from error
