"""The code in the README and the docs, with tiny models and short runs in place of real ones."""

import re
import shlex
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import keras_janus as kj

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "tests" / "data" / "checkpoints"
PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "benchmarks/*.md", "keras_janus/*/*.md")
    for page in sorted(ROOT.glob(pattern))
]
ADDRESS = "127.0.0.1:8000"
# `add` names a network after its file, so this one gets the name that the pages use.
_MOBILENET = "mobilenetv3_large_100.ra_in1k.keras"
_SIGLIP = str(CHECKPOINTS / "siglip")
_SMALLER = {
    r"^create (\S+)": rf"create \1 --model {_SIGLIP} --small {_MOBILENET}",
    r'(Bundle\.create\("\S+", "photos/"), unl': (
        rf'\1, model="{_SIGLIP}", small="{_MOBILENET}", unl'
    ),
    r"timm/mobilenetv3_large_100\.ra_in1k": _MOBILENET,
    "google/vit-base-patch16-224": str(CHECKPOINTS / "vit"),
    "facebook/dinov2-small": str(CHECKPOINTS / "dinov2"),
    "google/siglip-base-patch16-224": _SIGLIP,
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


def write_small_network(folder):
    """Writes MobileNetV3's stand-in, fitted to ViT-B's on the photos in `folder`.

    Calibration refuses a network that does not agree with the bundle's model.
    """
    paths = sorted(path for path in folder.glob("*photos/**/*") if path.is_file())
    vit, layers = kj.ViT.from_preset(CHECKPOINTS / "vit"), keras.layers
    logits = np.asarray(vit(vit.preprocess(paths)))
    convolution = layers.Conv2D(12, 4, 4, kernel_initializer=keras.initializers.GlorotUniform(0))
    body = [keras.Input((16, 16, 3)), layers.Rescaling(1 / 255), convolution, layers.Flatten()]
    bilinear = Image.Resampling.BILINEAR
    pixels = [Image.open(path).convert("RGB").resize((16, 16), bilinear) for path in paths]
    features = np.asarray(keras.Sequential(body)(np.array(pixels, np.float32)))
    centre, bias = features.mean(axis=0), logits.mean(axis=0)
    kernel = np.linalg.lstsq(features - centre, logits - bias, rcond=0.01)[0]
    model = keras.Sequential([*body, layers.Dense(logits.shape[1])])
    model.layers[-1].set_weights([kernel, bias - centre @ kernel])
    model.save(folder / _MOBILENET)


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
