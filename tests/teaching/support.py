import numpy as np
from PIL import Image

import keras_janus as kj

COLOURS = {
    "blue": (40, 40, 200),
    "green": (40, 200, 40),
    "red": (200, 40, 40),
    "white": (220, 220, 220),
    "yellow": (220, 220, 30),
}
OWN = ("blue", "green", "red")
BLACK = np.zeros((40, 40, 3), np.uint8)


def paint(folder, names=tuple(COLOURS), count=8, seed=0):
    random = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            coarse = (COLOURS[name] + random.integers(-30, 30, (2, 2, 3))).astype(np.uint8)
            Image.fromarray(coarse).resize((40, 40)).save(folder / name / f"{index:02}.png")
    return folder


def answers(bundle, folder, *server, **rules):
    """The result for each photo, by its path."""
    with kj.Client(bundle, *server, threads=1, **rules) as client:
        return {path: client.classify(path) for path in sorted(folder.glob("*/*"))}


def wrong(results):
    return {str(path): x.label for path, x in results.items() if x.label != path.parent.name}
