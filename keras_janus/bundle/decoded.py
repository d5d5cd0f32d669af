"""One frame's picture, decoded once, and resized for a network only when that network runs."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.geometry import Activations
from keras_janus.core.network import Network
from keras_janus.media.images import load_image
from keras_janus.media.inputs import InputSource, input_pixels
from keras_janus.media.preprocessing import (
    WHOLE,
    Preprocessing,
    Region,
    crop,
    is_large,
    pixel_box,
    side_to_decode,
    size_of,
)


class DecodedImage:
    """Raises at once if `source` cannot be read. A `region` is stretched to each network's input.

    An RGB array is not copied, so it must stay as it is until the frame is answered or `shrunk`.
    """

    _picture: Image.Image | np.ndarray

    def __init__(
        self, source: InputSource, manifest: Manifest, region: Region | None = None
    ) -> None:
        self._manifest, self.stretched = manifest, region is not None
        self._pixels: dict[tuple[Preprocessing, bool], np.ndarray] = {}
        self._large = False
        given: Any = source
        if manifest.takes_video:
            if region:
                raise ValueError(f"A video model sees whole frames. Received: region={region}")
            clip = input_pixels(source, manifest.preprocessing, manifest.image_shape)
            self._pixels[manifest.preprocessing, True] = clip
            return
        if _is_rgb_array(given):
            left, top, right, bottom = pixel_box(region or WHOLE, size_of(given))
            self._picture = given[top:bottom, left:right]
        else:
            side = side_to_decode(region, manifest.min_side) if region else manifest.min_side
            whole = load_image(given, min_side=side)
            self._picture = crop(whole, region) if region else whole
        self._large = is_large(self._picture)
        if len({self._resizing(network) for network in manifest.networks}) == 1:
            self.pixels(manifest.model)  # There is nothing to put off.

    @cached_property
    def image(self) -> Image.Image:
        """The picture or its region. A clip has none."""
        picture = self._picture
        return load_image(picture) if isinstance(picture, np.ndarray) else picture

    def pixels(self, network: Network) -> np.ndarray:
        """The 8-bit pixels that the network's preprocessing gives."""
        preprocessing, exact = key = self._resizing(network)
        if (found := self._pixels.get(key)) is None:
            found = preprocessing.fit(self._picture, stretch=self.stretched, exact=exact)
            self._pixels[key] = found
        return found

    def frame(self, network: Network) -> Activations:
        return network.frame(self.pixels(network))

    def shrunk(self) -> "DecodedImage":
        """Resizes for every network now, and lets go of the whole picture."""
        for network in self._manifest.networks:
            self.pixels(network)
        for name in ("_picture", "image"):
            vars(self).pop(name, None)
        return self

    def _resizing(self, network: Network) -> tuple[Preprocessing, bool]:
        """The exported model gets exactly its publisher's pixels.

        A small network shares them if it can, unless resizing would then take longer than it does.
        """
        shares = network.preprocessing == self._manifest.preprocessing
        return network.preprocessing, shares and not (network.is_separate and self._large)


def _is_rgb_array(source: object) -> bool:
    if not isinstance(source, np.ndarray):
        return False
    return source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size > 0
