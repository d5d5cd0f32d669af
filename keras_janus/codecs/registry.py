"""Every codec, by the name that packets carry. A name has at most 12 bytes.

An entry here is all that the packet, the server, the profiler, calibration and the planner need.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from PIL import features

from keras_janus.codecs.pictures import Picture
from keras_janus.codecs.quantizer import Quantizer
from keras_janus.codecs.raw import FloatTokens, PackedPixels
from keras_janus.core.quality import EXACT, Quality


class ImageCoder(Protocol):
    """Codes a resized uint8 image or clip. A payload that is unusable raises a `WireError`."""

    def encode(self, pixels: np.ndarray) -> bytes: ...
    def decode(self, payload: bytes, shape: tuple[int, ...]) -> np.ndarray: ...


class TokenCoder(Protocol):
    """Codes one frame's tokens. A payload that is unusable raises a `WireError`."""

    def encode(self, tokens: np.ndarray, sizes: np.ndarray) -> bytes: ...
    def decode(self, payload: bytes, count: int, width: int) -> np.ndarray: ...


class _Codec:
    usual: Quality | None
    lossless: bool

    @property
    def prior(self) -> Quality:
        """What is assumed where it was not measured. Only a lossless codec is exact."""
        return EXACT if self.lossless else self.usual or Quality(0.95, 0.07)


@dataclass(frozen=True)
class ImageCodec(_Codec):
    """`usual` is ViT-B's quality on ImageNet. A codec without it is planned with only once
    calibration has measured it. One that is `fine` is also measured on unsure frames.
    """

    coder: ImageCoder
    usual: Quality | None = None
    lossless: bool = False
    fine: bool = False
    longest_side: float = math.inf

    def fits(self, shape: tuple[int, ...]) -> bool:
        return max(math.prod(shape[:-2]), shape[-2]) <= self.longest_side


@dataclass(frozen=True)
class TokenCodec(_Codec):
    """`coder` takes the number of special tokens."""

    coder: Callable[[int], TokenCoder]
    usual: Quality | None = None
    lossless: bool = False


def _jpeg(quality: int, usual: Quality) -> ImageCodec:
    options = {"quality": quality, "subsampling": 0 if quality > 90 else 2, "optimize": True}
    return ImageCodec(Picture("JPEG", options), usual, fine=quality > 90, longest_side=65_500)


def _webp(quality: int, **options: Any) -> ImageCodec:
    # Slower methods save a few percent of the bytes, for twice the time.
    coder = Picture("WEBP", {"quality": quality, "method": 2, **options})
    return ImageCodec(coder, None, "lossless" in options, quality >= 90, longest_side=16_383)


def _avif(quality: int) -> ImageCodec:
    # A ViT minds subsampled colour more than the eye does.
    options = {"quality": quality, "speed": 9, "subsampling": "4:4:4", "max_threads": 1}
    return ImageCodec(Picture("AVIF", options), fine=quality >= 90, longest_side=32_768)


IMAGE_CODECS: dict[str, ImageCodec] = {
    "jpeg95": _jpeg(95, Quality(0.99, 0.0012)),
    "jpeg90": _jpeg(90, Quality(0.975, 0.014)),
    "jpeg75": _jpeg(75, Quality(0.97, 0.035)),
    "jpeg50": _jpeg(50, Quality(0.95, 0.068)),
    "lzw": ImageCodec(PackedPixels(), lossless=True),
}
if features.check("webp"):
    IMAGE_CODECS |= {f"webp{quality}": _webp(quality) for quality in (90, 75, 50)}
    IMAGE_CODECS["webp-exact"] = _webp(20, lossless=True, method=0)
if features.check("avif"):
    IMAGE_CODECS |= {f"avif{quality}": _avif(quality) for quality in (90, 60)}

# The quantizer's step is in robust deviations.
TOKEN_CODECS: dict[str, TokenCodec] = {
    "float32": TokenCodec(lambda _: FloatTokens(packed=False), lossless=True),
    "lzw": TokenCodec(lambda _: FloatTokens(packed=True), lossless=True),
    "quant": TokenCodec(partial(Quantizer, 0.5), Quality(0.975, 0.005)),
}


def codec_at(point: int, name: str) -> ImageCodec | TokenCodec:
    return TOKEN_CODECS[name] if point else IMAGE_CODECS[name]
