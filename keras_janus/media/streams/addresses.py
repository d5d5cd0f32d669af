"""Where FFmpeg finds a camera, a URL or a pipe, and what to call it in a message."""

import re
import ssl
import sys
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal
from urllib.request import getproxies

from keras_janus.media.video.decoder import VideoError

SCHEMES = ("rtsp", "rtsps", "http", "https")
# Any other step of a path may be a token.
_COMMON_STEP = re.compile(
    r"((axis|cam|camera|cgi|bin|ch|channels?|feed|h26[45]|hls|image|index|live|main|master|media"
    r"|mjpe?g|playlist|preview|realmonitor|snapshot|stream|streaming|sub|video)[_-]?\d{0,2}){1,3}"
    r"(\.(amp|cgi|flv|jpe?g|m3u8|mjpe?g|mp4|sdp|ts))?|\d{0,3}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Address:
    """`name` is safe to show. `location` may hold a password. An open `file` has none."""

    kind: Literal["url", "camera", "pipe"]
    name: str
    location: str = field(repr=False)
    options: dict[str, str]
    format: str | None = None
    file: Any = None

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
        "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp,crypto",
        # Over UDP, each lost packet smears the picture until the next key frame.
        "rtsp_flags": "prefer_tcp",
        "allowed_media_types": "video",
        "tls_verify": "1",
    }
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    if scheme == "https":  # FFmpeg knows only $http_proxy, and would use it for this too.
        proxy = getproxies().get("https", "")
        options["http_proxy"] = f"http://{proxy}" if proxy and "://" not in proxy else proxy
    return Address("url", name, f"{scheme}://{rest}", options)


def camera_address(camera: int | str) -> Address:
    """A camera by its number, or by its device's path."""
    if sys.platform == "darwin":
        options = {"framerate": "30"}  # FFmpeg's default of 29.97 is refused.
        return Address("camera", f"camera {camera}", f"{camera}:none", options, "avfoundation")
    path = camera if isinstance(camera, str) else f"/dev/video{camera}"
    return Address("camera", f"the camera {path}", path, {}, "v4l2")


def pipe_address(path: str) -> Address:
    """A named pipe, or "-" for standard input."""
    if path == "-":
        return Address("pipe", "standard input", "fd:", {"fd": "0", "protocol_whitelist": "fd"})
    return Address("pipe", path, f"file:{path}", {"protocol_whitelist": "file"})


def file_address(file: Any) -> Address:
    """A file or a pipe that the caller has opened."""
    name = getattr(file, "name", None)
    if not name or not isinstance(name, str):
        name = f"file descriptor {name}" if isinstance(name, int) else "the open file"
    return Address("pipe", name, "", {"protocol_whitelist": "none"}, file=file)


def without_secrets(url: str) -> str:
    """The scheme, the host, and as much of the path as is made of common words.

    >>> without_secrets("rtsp://admin:p@ss@10.0.0.7:554/live/Zq8xK2?token=abc")
    'rtsp://10.0.0.7:554/live/...'
    """
    scheme = match.group() if (match := re.match(r"[A-Za-z][\w+]*:/+", url)) else ""
    login, _, place = url.removeprefix(scheme).rpartition("@")
    if re.search("[/?][^#]*$", login):  # The "@" may be inside a token, and not before the host.
        return f"{scheme}..."
    # Cameras also take passwords as `name=value`, in the query or in the path.
    host, *steps = re.split("/[^/]*[=&;]", re.split("[?#]", place)[0])[0].split("/")
    shown = list(takewhile(_COMMON_STEP.fullmatch, steps))
    return scheme + "/".join([host, *shown, *["..."] * (shown != steps)])
