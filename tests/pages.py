"""The code in the README and the docs, with tiny models and short runs in place of real ones."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "tests" / "data" / "checkpoints"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
ADDRESS = "127.0.0.1:8000"
_SMALLER = {
    "google/vit-base-patch16-224": str(CHECKPOINTS / "vit"),
    "facebook/dinov2-small": str(CHECKPOINTS / "dinov2"),
    "google/siglip-base-patch16-224": str(CHECKPOINTS / "siglip"),
    "my-videomae/": str(CHECKPOINTS / "videomae"),
    r"num_layers=(24|6)\b": "num_layers=1",
    "hidden_dim=1024": "hidden_dim=32",
    r"keras\.applications\.ResNet50\(weights=None\)": (
        "keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(2, 3)])"
    ),
    r"minutes=\d+": "minutes=0.001",
    r"/dev/video\d": "video.mp4",
    r'\.stream\((\d|"\w+://[^"]*")': '.stream("video.mp4"',
}


def smaller(code):
    for large, small in _SMALLER.items():
        code = re.sub(large, small, code)
    return code


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each `keras-janus` command, up to any pipe or redirection."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?m)(?:^|\| )keras-janus ([^|&<>\n]*)", text)
    return [shlex.split(smaller(line), comments=True) for line in lines]


def outages(log):
    """The client's reports of a server that failed. On a busy machine one may be too slow."""
    return re.findall(r"No answer from \S+ \((?!too slow).*", log)
