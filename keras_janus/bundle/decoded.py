"""One frame's picture, decoded once, and resized for a network only when that network runs."""

from typing import Any

import numpy as np
from PIL import Image

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.activations import Activations
from keras_janus.core.network import Network
from keras_janus.media.images import load_image
from keras_janus.media.inputs import InputSource, input_pixels
from keras_janus.media.preprocessing import Preprocessing, Region, crop, side_to_decode


class DecodedImage:
    """Raises at once if `source` cannot be read. A `region` is stretched to each network's input.

    `image` is the picture or its region, and a clip has none.
    """

    image: Image.Image

    def __init__(
        self, source: InputSource, manifest: Manifest, region: Region | None = None
    ) -> None:
        self._recipes, self.stretched = manifest.preprocessings, region is not None
        self._exported = manifest.preprocessing
        self._pixels: dict[Preprocessing, np.ndarray] = {}
        if manifest.takes_video:
            if region:
                raise ValueError(f"A video model sees whole frames. Received: region={region}")
            recipe = manifest.preprocessing
            self._pixels[recipe] = input_pixels(source, recipe, manifest.image_shape)
            return
        given: Any = source
        side = side_to_decode(region, manifest.min_side) if region else manifest.min_side
        whole = load_image(given, min_side=side)
        self.image = crop(whole, region) if region else whole
        if len(self._recipes) == 1:  # There is nothing to put off.
            self.pixels(manifest.model)

    def pixels(self, network: Network) -> np.ndarray:
        """The 8-bit pixels that the network's preprocessing gives."""
        return self._fitted(network.preprocessing)

    def frame(self, network: Network) -> Activations:
        return network.frame(self.pixels(network))

    def shrunk(self) -> "DecodedImage":
        """Resizes for every network now, and lets go of the whole picture."""
        for recipe in self._recipes:
            self._fitted(recipe)
        vars(self).pop("image", None)
        return self

    def _fitted(self, recipe: Preprocessing) -> np.ndarray:
        if (found := self._pixels.get(recipe)) is None:
            found = recipe.fit(self.image, stretch=self.stretched, exact=recipe == self._exported)
            self._pixels[recipe] = found
        return found
