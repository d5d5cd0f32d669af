"""A network's preprocessing as a user gives it: a record, some of its fields, or a name."""

import re
from dataclasses import fields
from typing import Any

from keras_janus.media.preprocessing import Preprocessing

Recipe = Preprocessing | dict[str, Any] | str

# "tf", "torch" and "caffe" are the modes of `preprocess_input` in `keras.applications`.
RECIPES: dict[str, dict[str, Any]] = {
    "raw": {"scale": 1.0, "mean": (0.0,) * 3, "std": (1.0,) * 3},
    "unit": {"scale": 1 / 255, "mean": (0.0,) * 3, "std": (1.0,) * 3},
    "tf": {"scale": 1 / 255, "mean": (0.5,) * 3, "std": (0.5,) * 3},
    "torch": {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "caffe": {"scale": 1.0, "mean": (123.68, 116.779, 103.939), "std": (1.0,) * 3},
}
CHOICES = (
    "'raw' (0 to 255), 'unit' (0 to 1), 'tf' (-1 to 1), 'torch' (ImageNet's mean and deviation) "
    "or 'caffe' (BGR, less ImageNet's mean)"
)
_NAMED = re.compile(rf"({'|'.join(RECIPES)})(?::([1-9]\d*)(?:x([1-9]\d*))?)?")


def recipe_fields(recipe: Recipe | None, channels: int) -> tuple[dict[str, Any], bool]:
    """The fields of `Preprocessing` that `recipe` sets, and whether the model reads BGR.

    A name may end in a size, as in "tf:160" or "tf:120x160", the height first.
    """
    if isinstance(recipe, Preprocessing):
        return recipe.get_config(), False
    if recipe is None or isinstance(recipe, dict):
        known = [field.name for field in fields(Preprocessing)]
        if unknown := sorted((recipe or {}).keys() - set(known)):
            raise ValueError(f"`preprocessing` has the fields {known}. Received: {unknown}")
        return dict(recipe or {}), False
    if (match := _NAMED.fullmatch(str(recipe).strip().lower())) is None:
        raise ValueError(
            f"`preprocessing` must be a dict, or {CHOICES}, with a size if need be, as in "
            f"'tf:224'. Received: preprocessing={recipe!r}"
        )
    name, height, width = match.groups()
    given = dict(RECIPES[name])
    if channels == 1 and len(set(given["mean"])) > 1:
        raise ValueError(f"A grey model needs a grey recipe. Received: preprocessing={recipe!r}")
    given |= {key: given[key][:channels] for key in ("mean", "std")}
    size = {"size": (int(height), int(width or height))} if height else {}
    return given | size, name == "caffe"
