"""`keras-janus info`."""

import json
from typing import Any

from keras_janus.cli.common import AsJson, BundleArgument, print_table
from keras_janus.core.terminal import cost_text, say

_LABELS_SHOWN = 5


def info(bundle: BundleArgument, as_json: AsJson = False) -> None:
    """Describe a bundle, and check its files."""
    from keras_janus.api import Bundle

    told = Bundle(bundle).info()
    if as_json:
        print(json.dumps(told))
    else:
        _print_model(told)
        say(
            "Versions: bundle format {format_version}, read by keras-janus {keras_janus}".format(
                **told
            )
        )
        _print_levels(told)
        if told["lessons"]:
            print("\nLessons. Those that were taught here keep a copy of their picture.\n")
            places = {name: str(index) for index, name in enumerate(told["classes"])}
            print_table(
                ["Class", "Index", "Lessons"],
                ([k, places[k], str(x)] for k, x in told["lessons"].items()),
            )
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
    taught = f"; with the lessons, {len(told['classes'])} classes" * bool(
        told["lessons"] and told["teachable"]
    )
    say(f"Output:   {told['num_outputs']} values, {told['output_kind']}{taught}")
    if labels:
        rest = f"; and {len(labels) - _LABELS_SHOWN} more" * (len(labels) > _LABELS_SHOWN)
        say(f"Labels:   {'; '.join(labels[:_LABELS_SHOWN])}{rest}")
    say(f"Answers:  as the model {told['model']}, in results, events and updates")
    if told["device_copy"]:
        former = told["former_model"]
        kept = f"the model {former}, which `update --rollback` restores" if former else "none"
        say(f"Former:   {kept}")


def _print_levels(told: dict[str, Any]) -> None:
    from keras_janus.core.task import TASKS

    task, levels = TASKS["softmax" if told["lessons"] else told["output_kind"]], told["levels"]
    print()
    print_table(
        ["Model", "Input", "Cost", task.heading, "At least", "Top-1", "Images"],
        (
            [
                level["variant"] or "exported",
                _by(level["image_shape"][-3:-1]),
                cost_text(level["cost"]),
                *(task.figure(level[key]) for key in ("agreement", "agreement_at_least", "top1")),
                str(level["images"] or "-"),
            ]
            for level in levels
        ),
    )
    if not any(level["images"] for level in levels):
        print("No level is measured: run `keras-janus calibrate` on your own images.")


def _by(sides: int | list[int]) -> str:
    return f"a shorter side of {sides}" if isinstance(sides, int) else "x".join(map(str, sides))
