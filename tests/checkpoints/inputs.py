"""The inputs that the tests share with `make_references.py`."""

from pathlib import Path

import numpy as np
from PIL import Image

TINY = Path(__file__).parents[1] / "data" / "checkpoints"
FIXTURES = Path(__file__).parent / "fixtures"

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_SQUARE = {"height": 16, "width": 16}
# A family, and a preprocessor_config.json.
PROCESSORS = {
    "vit_old": ("vit", {"size": 16, "do_normalize": True, "do_resize": True}),
    "vit_new": ("vit", {"size": {"height": 16, "width": 24}, "resample": 3, **_IMAGENET}),
    "vit_unscaled": ("vit", {"size": _SQUARE, "do_rescale": False, "do_normalize": False}),
    "deit_old": (
        "deit",
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 19, "crop_size": 16},
    ),
    "deit_uncropped": ("deit", {"size": _SQUARE, "do_center_crop": False, **_IMAGENET}),
    "dinov2_old": ("dinov2", {"size": 19, "crop_size": 16, "rescale_factor": 1 / 256}),
    "dinov2_new": (
        "dinov2",
        {
            "image_processor_type": "BitImageProcessorFast",
            "size": {"shortest_edge": 19},
            "crop_size": _SQUARE,
            "do_pad": None,
            **_IMAGENET,
        },
    ),
    "clip_old": (
        "clip",
        {"feature_extractor_type": "CLIPFeatureExtractor", "size": 16, "crop_size": 16},
    ),
    "siglip": ("siglip", {"size": _SQUARE}),
    "videomae_old": (
        "videomae",
        {"feature_extractor_type": "VideoMAEFeatureExtractor", "size": 18, "crop_size": 16},
    ),
}
_TIMM = {"input_size": (3, 16, 16), "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
TIMM_RECIPES = {
    "timm_center": {**_TIMM, "interpolation": "bicubic", "crop_pct": 0.84},
    "timm_squash": {**_TIMM, "interpolation": "bilinear", "crop_pct": 0.9, "crop_mode": "squash"},
}

# Each model with transformers' tokenizer for it. SigLIP 2's config still names Gemma's.
TEXT_MODELS = {
    "google/siglip-base-patch16-224": "SiglipTokenizer",
    "google/siglip2-base-patch16-224": "Siglip2Tokenizer",
}
MIXED_TEXTS = [
    "A photo of a Banana",
    "THE U.S. Navy's T-shirt (XL), 50% off!",
    " Crème  Brûlée / ÉCLAIR_2 ",
    "\u201cSTOP\u201d \u2014 a <sign>\u2026 猫\tЖди",
]
REAL_PROMPTS = ["A naval officer's portrait.", "a cat and/or <a> dog", "un café  à Paris", "a flag"]


def noise(shape):
    """A batch of two normalised inputs."""
    return np.random.RandomState(0).uniform(-2, 2, (2, *shape)).astype(np.float32)


def photo(index):
    """Noise, on which a crop that is one pixel off shows: a landscape, then a portrait."""
    shape = [(41, 67, 3), (58, 37, 3)][index]
    return Image.fromarray(np.random.RandomState(index).randint(256, size=shape, dtype=np.uint8))


def real_photo():
    from matplotlib import cbook

    return Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
