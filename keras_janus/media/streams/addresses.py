"""Where FFmpeg finds a camera, a URL or a pipe, and what to call it in a message."""

import re
import ssl
import sys
from dataclasses import dataclass, field
from typing import Literal

from keras_janus.media.video.decoder import VideoError

SCHEMES = ("rtsp", "rtsps", "http", "https")


@dataclass(frozen=True)
class Address:
    """`name` is safe to show. `location` may hold a password."""

    kind: Literal["url", "camera", "pipe"]
    name: str
    location: str = field(repr=False)
    options: dict[str, str]
    format: str | None = None

    @property
    def encrypted(self) -> bool:
        return self.location.startswith(("https:", "rtsps:"))


def url_address(url: str) -> Address:
    scheme, _, rest = url.strip().partition("://")
    scheme, name = scheme.lower(), without_secrets(url.strip())
    if scheme not in SCHEMES:
        raise VideoError(f"A URL must start with one of {', '.join(SCHEMES)}. Received: {name}")
    host = re.split("[/?#]", rest)[0].rpartition("@")[2]
    if not re.fullmatch(r"(\[[^]]+\]|[^:\s]+)(:\d*)?", host):
        raise VideoError(
            f"Cannot read {name}: its host or port is malformed. "
            "In a password, write / as %2F, ? as %3F and # as %23"
        )
    options = {
        # No playlist or redirect can lead to a local file.
        "protocol_whitelist": "http,https,tcp,tls,rtp,udp,crypto",
        # Over UDP, each lost packet smears the picture until the next key frame.
        "rtsp_flags": "prefer_tcp",
        "allowed_media_types": "video",
        "tls_verify": "1",
    }
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    return Address("url", name, f"{scheme}://{rest}", options)


def camera_address(camera: int | str) -> Address:
    """A camera by its number, or by its device's path."""
    if sys.platform == "darwin":
        options = {"framerate": "30"}  # FFmpeg's default of 29.97 is refused.
        return Address("camera", f"camera {camera}", f"{camera}:none", options, "avfoundation")
    path = camera if isinstance(camera, str) else f"/dev/video{camera}"
    return Address("camera", f"the camera {path}", path, {}, "v4l2")


def pipe_address(pipe: int | str) -> Address:
    """A pipe by its file descriptor, or by its path."""
    if isinstance(pipe, str):
        return Address("pipe", pipe, f"file:{pipe}", {"protocol_whitelist": "file"})
    name = f"file descriptor {pipe}" if pipe else "standard input"
    return Address("pipe", name, "fd:", {"fd": str(pipe), "protocol_whitelist": "fd"})


def without_secrets(url: str) -> str:
    """The scheme, host and plain path. Cameras also take passwords as `name=value` in the rest.

    >>> without_secrets("rtsp://admin:p@ss/word@10.0.0.7:554/live?token=abc")
    'rtsp://10.0.0.7:554/live'
    """
    scheme = match.group() if (match := re.match(r"[A-Za-z][\w+]*:/+", url)) else ""
    login, _, place = url.removeprefix(scheme).rpartition("@")
    if re.search("[/?].*=", login):  # The "@" may be inside such a value.
        return f"{scheme}..."
    place = re.split("[?#]", place)[0]
    return scheme + re.split("/[^/]*[=&;]", place)[0]
