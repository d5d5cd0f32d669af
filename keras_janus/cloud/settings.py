"""What a server is told, and the rule on who may reach it."""

import ipaddress
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keras_janus.core.checks import non_negative_number, positive_integer
from keras_janus.runtime.protocol import TOKEN_VARIABLE
from keras_janus.runtime.registry import RUNTIMES

ENGINES = ("auto", "keras", *RUNTIMES)
DRAIN_SECONDS = 30
_MAX_COUNT = 1_000_000
_ORIGIN = r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?"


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
    cors_origin: Sequence[str] = ()
    provider: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_model_name(self.name)
        if self.engine not in ENGINES:
            raise ValueError(f"`engine` must be in {ENGINES}. Received: engine={self.engine!r}")
        given = [name for name in ("threads", "workers") if getattr(self, name) is not None]
        _check_counts(self, "max_queue", "max_batch", *given)
        object.__setattr__(self, "cors_origin", tuple(map(_origin, _listed(self.cors_origin))))
        object.__setattr__(self, "provider", tuple(map(str, _listed(self.provider))))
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
        _check_counts(self, "replicas", *([] if self.max_replicas is None else ["max_replicas"]))
        non_negative_number("replica_gpus", self.replica_gpus)
        if self.most < self.replicas:
            raise ValueError(
                f"`max_replicas` must be at least `replicas`, {self.replicas}. "
                f"Received: max_replicas={self.max_replicas}"
            )

    @property
    def most(self) -> int:
        return self.replicas if self.max_replicas is None else self.max_replicas


def check_machine(**counts: int | None) -> None:
    """Refuses more threads or copies than this machine could make any use of."""
    most = max(4 * (os.cpu_count() or 1), 16)
    for name, count in counts.items():
        if count is not None and count > most:
            raise ValueError(
                f"`{name}` must be at most {most} on this machine of {os.cpu_count()} cores. "
                f"Received: {name}={count}"
            )


def _check_counts(record: object, *names: str) -> None:
    for name in names:
        object.__setattr__(record, name, positive_integer(name, getattr(record, name), _MAX_COUNT))


def _listed(given: object) -> Sequence[object]:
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


def _check_model_name(name: str) -> None:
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
