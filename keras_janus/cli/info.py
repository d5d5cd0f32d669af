"""`keras-janus info`."""

import json
from typing import Any

from keras_janus.cli.common import AsJson, BundleArgument, print_table
from keras_janus.core.outputs import agreement_name, figure
from keras_janus.core.terminal import say

_LABELS_SHOWN = 5


def info(bundle: BundleArgument, as_json: AsJson = False) -> None:
    """Describe a bundle, and check its files."""
    from keras_janus import __version__
    from keras_janus.bundle.description import describe
    from keras_janus.bundle.folder import Bundle

    told = describe(Bundle.open(bundle))
    if as_json:
        print(json.dumps({**told, "keras_janus": __version__}))
    else:
        _print_model(told)
        say(f"Versions: bundle format {told['format_version']}, read by keras-janus {__version__}")
        _print_levels(told)
        print()
        rows = [
            [x["role"], x["name"], "damaged" if x["problem"] else f"{x['bytes'] / 1e6:.2f}"]
            for x in told["files"]
        ]
        print_table(["Role", "File", "MB"], rows, text=2)
    if problems := [file["problem"] for file in told["files"] if file["problem"]]:
        raise ValueError(problems[0])


def _print_model(told: dict[str, Any]) -> None:
    model, recipe, labels = told["architecture"], told["preprocessing"], told["labels"]
    say(
        f"Model:    {model['num_layers']} blocks of width {model['hidden_dim']}, "
        f"{told['num_tokens']} tokens, {model['pooling']} pooling, hash {told['model_hash'][:16]}"
    )
    cloud = "none, as this is a device copy" if told["device_copy"] else "float32"
    say(f"Weights:  on the edge {told['quantize'] or 'float32'}; in the cloud {cloud}")
    say(
        f"Input:    {_by(told['image_shape'])}, after a {recipe['interpolation']} resize to "
        f"{_by(recipe['resize'] or recipe['size'])}; mean {recipe['mean']}, std {recipe['std']}"
    )
    say(f"Output:   {told['num_outputs']} values, {told['output_kind']}")
    if labels:
        rest = f"; and {len(labels) - _LABELS_SHOWN} more" * (len(labels) > _LABELS_SHOWN)
        say(f"Labels:   {'; '.join(labels[:_LABELS_SHOWN])}{rest}")


def _print_levels(told: dict[str, Any]) -> None:
    kind, levels = told["output_kind"], told["levels"]
    print()
    print_table(
        ["Level", "Cost", agreement_name(kind), "At least", "Top-1", "Images"],
        (
            [
                _by(level["image_shape"][-3:-1]) + ", distilled" * level["distilled"],
                f"{level['cost']:.2f}",
                *(figure(level[key], kind) for key in ("agreement", "agreement_at_least", "top1")),
                str(level["images"] or "-"),
            ]
            for level in levels
        ),
    )
    if not any(level["images"] for level in levels):
        print("No level is measured: run `keras-janus calibrate` on your own images.")


def _by(sides: int | list[int]) -> str:
    return f"a shorter side of {sides}" if isinstance(sides, int) else "x".join(map(str, sides))
