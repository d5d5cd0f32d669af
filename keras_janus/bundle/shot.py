"""One frame's picture, decoded once, and resized for a network only when that network runs."""

import numpy as np

from keras_janus.bundle.manifest import Manifest
from keras_janus.core.activations import Activations
from keras_janus.core.network import Network
from keras_janus.media.images import load_image
from keras_janus.media.inputs import InputSource, input_pixels
from keras_janus.media.preprocessing import Preprocessing


class Shot:
    """Raises at once if `source` cannot be read."""

    def __init__(self, source: InputSource, manifest: Manifest) -> None:
        self._recipes = manifest.recipes
        self._pixels: dict[Preprocessing, np.ndarray] = {}
        if len(self._recipes) == 1:  # There is nothing to put off, and a clip is read resized.
            recipe = manifest.preprocessing
            self._pixels[recipe] = input_pixels(source, recipe, manifest.image_shape)
        else:
            self._image = load_image(source, min_side=manifest.min_side)  # type: ignore[arg-type]

    def pixels(self, network: Network) -> np.ndarray:
        """The 8-bit pixels that the network's preprocessing gives."""
        if (found := self._pixels.get(recipe := network.preprocessing)) is None:
            found = self._pixels[recipe] = recipe.fit(self._image)
        return found

    def frame(self, network: Network) -> Activations:
        return network.frame(self.pixels(network))

    def shrunk(self) -> "Shot":
        """Resizes for every network now, and lets go of the whole picture."""
        for recipe in self._recipes - self._pixels.keys():
            self._pixels[recipe] = recipe.fit(self._image)
        vars(self).pop("_image", None)
        return self
