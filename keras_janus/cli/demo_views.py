"""The demo's images: crops of Matplotlib's sample photo, and a picture of the merged patches."""

import io
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.schedule import Schedule
from keras_janus.datasets.entries import Entry
from keras_janus.runtime.engine import NamedStages
from keras_janus.runtime.reduction import Moves
from keras_janus.runtime.registry import open_engine

VIEWS = 24
_LEAST_SIDE = 0.5
_OUTLINE = (255, 200, 0)
_ZOOM = 3  # Keeps the outlines thin.


def sample_photo() -> Path:
    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def write_views(folder: Path) -> list[Entry]:
    """Square crops at seeded places, with from half to all of the photo's shorter side."""
    rng, entries = np.random.default_rng(0), []
    with Image.open(sample_photo()) as photo:
        for number in range(1, VIEWS + 1):
            side = round(rng.uniform(_LEAST_SIDE, 1) * min(photo.size))
            left, top = (int(rng.integers(length - side + 1)) for length in photo.size)
            path = folder / f"{number}.bmp"
            photo.crop((left, top, left + side, top + side)).save(path)
            entries.append(Entry(name=str(number), path=path))
    return entries


def patch_groups(bundle: BundleFolder, pixels: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
    """At each point from 0, the token that holds each patch, or -1 if the patch was dropped."""
    engine, geometry = open_engine(bundle, only=[None]), bundle.manifest.geometry
    stages = engine.models[None][0]
    assert isinstance(stages, NamedStages)
    moves: list[Moves] = []
    stages.on_moves = moves.append
    state, found = bundle.manifest.model.frame(pixels), [np.arange(geometry.num_tokens)]
    for point in range(1, geometry.num_layers + 1):
        state = engine.run(state, schedule, point)
        groups = found[-1]
        if moves:
            kept, merged, partners = moves.pop()
            # One spare slot at the end, so that -1 stays -1.
            destination = np.full(geometry.num_tokens + 1, -1)
            destination[kept], destination[merged] = np.arange(len(kept)), partners
            groups = destination[groups]
        found.append(groups)
    return [groups[geometry.num_special :] for groups in found]


def draw_merges(
    bundle: BundleFolder, pixels: np.ndarray, schedule: Schedule, points: list[int]
) -> bytes:
    """A PNG of the image at each of `points`, with a legend."""
    manifest, groups = bundle.manifest, patch_groups(bundle, pixels, schedule)
    figure = Figure(figsize=(max(3.2 * len(points), 9), 4), layout="constrained")
    for axes, point in zip(figure.subplots(1, len(points)), points, strict=True):
        axes.imshow(_painted(pixels, groups[point], manifest.architecture["patch_size"]))
        tokens = len(set(groups[point].tolist()) - {-1}) + manifest.geometry.num_special
        axes.set_title(f"{f'After block {point}' if point else 'Input'}: {tokens} tokens")
        axes.set_axis_off()
    outline = np.divide(_OUTLINE, 255)
    legend = [
        Patch(fc="white", ec=outline, lw=2, label="Outline: where two tokens meet"),
        Patch(fc="slategrey", label="Flat colour: merged patches. The rest are as they were"),
    ]
    if (groups[points[-1]] < 0).any():
        legend.append(Patch(fc="magenta", label="Dropped"))
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _painted(pixels: np.ndarray, groups: np.ndarray, side: int) -> np.ndarray:
    rows, columns = (length // side for length in pixels.shape[:2])
    picture = pixels[: rows * side, : columns * side].repeat(_ZOOM, 0).repeat(_ZOOM, 1)
    owner = groups.reshape(rows, columns).repeat(side * _ZOOM, 0).repeat(side * _ZOOM, 1)
    for group, count in zip(*np.unique(groups, return_counts=True), strict=True):
        if count > 1:
            picture[owner == group] = picture[owner == group].mean(axis=0)
    picture[owner < 0] = 255, 0, 255
    picture[1:][owner[1:] != owner[:-1]] = _OUTLINE
    picture[:, 1:][owner[:, 1:] != owner[:, :-1]] = _OUTLINE
    return picture
