"""The server's memory while it decodes huge pictures, under a cap. Linux only.

    python benchmarks/decoding_memory.py BUNDLE   # ViT-B on two cores: about a minute

Eight clients at once send a picture, for each of the kinds that cost most to decode, while the
kernel caps the server's data at --cap-mb. Expect each to be answered or refused for its size, and
the peak resident size to stay under the cap. The exit status is 1 if an expectation fails.
"""

import argparse
import contextlib
import http.client
import io
import json
import re
import resource
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import ExifTags, Image

from keras_janus.cloud.server import ServerProcess
from keras_janus.runtime.protocol import HEADER_LENGTH

CLIENTS = 8
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6
# Mode, side, format and its options.
PICTURES = {
    "49 MP PNG": ("RGB", 7000, "PNG", {}),
    "49 MP PNG, transparent and turned": ("RGBA", 7000, "PNG", {"exif": TURNED}),
    "49 MP PNG, 16 bits": ("I;16", 7000, "PNG", {}),
    "49 MP PNG, cut short": ("RGB", 7000, "PNG", {}),
    "49 MP WebP": ("RGB", 7000, "WEBP", {"method": 0}),
    "196 MP JPEG": ("RGB", 14_000, "JPEG", {}),
    "100 MP progressive JPEG": ("RGB", 10_000, "JPEG", {"progressive": True, "subsampling": 0}),
    "240 MP progressive JPEG": ("RGB", 15_500, "JPEG", {"progressive": True, "subsampling": 0}),
}


def encoded(mode: str, side: int, kind: str, options: dict) -> bytes:
    file = io.BytesIO()
    Image.new(mode, (side, side), 99).save(file, kind, **options)
    return file.getvalue()


def send(port: int, picture: bytes) -> str:
    """What became of one picture."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 600)) as connection:
        try:
            connection.request("POST", "/v2/models/vit/infer", picture, {HEADER_LENGTH: "0"})
            reply = connection.getresponse()
        except OSError as error:
            return repr(error)
        if reply.status == 200:
            return "answered"
        message = json.loads(reply.read())["error"]
        if "truncated" in message:
            return "refused as truncated"
        return "refused for its size" if "past the limit" in message else message


def resident_mb(server: ServerProcess, field: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def memory(bundle: Path, cap_mb: int) -> bool:
    met = True
    with ServerProcess(bundle, "--engine", "litert") as server, ThreadPoolExecutor(CLIENTS) as pool:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap_mb * 10**6,) * 2)
        print(f"idle: {resident_mb(server, 'VmRSS'):.0f} MB; the cap is {cap_mb} MB")
        for name, recipe in PICTURES.items():
            picture, expected = encoded(*recipe), {"answered", "refused for its size"}
            if "cut short" in name:
                picture, expected = picture[:-1000], {"refused as truncated"}
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
            outcomes = Counter(pool.map(send, [server.port] * CLIENTS, [picture] * CLIENTS))
            peak = resident_mb(server, "VmHWM")
            print(f"{name:34} {peak:5.0f} MB at most  {dict(outcomes)}", flush=True)
            met &= peak < cap_mb and outcomes.keys() <= expected
        print(f"idle again: {resident_mb(server, 'VmRSS'):.0f} MB")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--cap-mb", type=int, default=1800)
    args = parser.parse_args()
    sys.exit(0 if memory(args.bundle, args.cap_mb) else "An expectation failed")


if __name__ == "__main__":
    main()
