"""A part of a picture, as shares of its width and height."""

import math
from collections.abc import Mapping
from typing import Any

from PIL import Image

from keras_janus.core.checks import frozen, is_number

Region = tuple[float, float, float, float]  # Left, top, right, bottom.
WHOLE: Region = (0.0, 0.0, 1.0, 1.0)
# By name. The region None is the whole picture, as a network's own preprocessing takes it.
Regions = Mapping[str | None, Region | None]


def check_region(region: Any) -> Region:
    sides = frozen(region)
    if isinstance(sides, tuple) and len(sides) == 4 and all(map(is_number, sides)):
        left, top, right, bottom = map(float, sides)
        if 0 <= left < right <= 1 and 0 <= top < bottom <= 1:
            return left, top, right, bottom
    raise ValueError(
        "A region is (left, top, right, bottom), as shares of the picture from 0 to 1, with left "
        f"under right and top under bottom. Received: region={region!r:.100}"
    )


def check_regions(regions: Any, region: Any = None) -> Regions:
    """What a stream looks at: the named `regions`, or else one view with no name."""
    if regions is None or (isinstance(regions, Mapping) and not regions):
        return {None: None if region is None else check_region(region)}
    if region is not None:
        raise ValueError("Give `region` or `regions`. Received both")
    if not isinstance(regions, Mapping) or not all(isinstance(x, str) and x for x in regions):
        raise ValueError(
            '`regions` maps names to regions, as in {"plate": (0, 0, 0.5, 1)}. '
            f"Received: regions={regions!r:.100}"
        )
    return {name: check_region(sides) for name, sides in regions.items()}


def pixel_box(region: Region, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The nearest whole pixels, and one at least."""
    (width, height), (left, top, right, bottom) = size, region
    x, y = min(round(left * width), width - 1), min(round(top * height), height - 1)
    return x, y, max(round(right * width), x + 1), max(round(bottom * height), y + 1)


def crop(image: Image.Image, region: Region) -> Image.Image:
    return image.crop(pixel_box(region, image.size))


def side_to_decode(region: Region, min_side: int) -> int:
    """The size at which a picture may be decoded so that `region` keeps `min_side` pixels."""
    left, top, right, bottom = region
    return math.ceil(min_side / max(min(right - left, bottom - top), 1e-6))
