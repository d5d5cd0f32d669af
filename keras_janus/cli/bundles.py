"""The commands that write a bundle or a portable file, describe a bundle, and serve one."""

import json
import textwrap
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

from keras_janus.api import Bundle, Row
from keras_janus.bundle.device import check_device_folder
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import check_destination
from keras_janus.cli.common import (
    AsJson,
    BundlePath,
    DeviceOut,
    Positional,
    exact_number,
    option,
    options_of,
    print_table,
)
from keras_janus.cloud.settings import Settings
from keras_janus.core.network import short_names
from keras_janus.core.task import TASKS
from keras_janus.core.terminal import cost_text, printable, say
from keras_janus.runtime.registry import RUNTIMES, check_name, weights_role

_LABELS_SHOWN = 5
_RAY = "Ray Serve"


def export(
    model: Positional[str],
    /,
    *,
    out: Path | None = None,
    device_out: DeviceOut = None,
    replace: bool = False,
    quantize: Annotated[str | None, option(choices=("int8", "none"), group="Edge files")] = None,
    runtime: Annotated[str, option(group="Edge files")] = "litert",
    prompts: Annotated[Path | None, option(group="Reading the model")] = None,
    preprocessing: Annotated[str | None, option(group="Reading the model")] = None,
) -> None:
    """A bundle as the `model` is copied, or gets another runtime or precision.

    Args:
        model: A hub id, a checkpoint folder, a .keras file or a bundle.
        out: The bundle folder to write. A bundle's default is itself.
        replace: Allow the loss of trained or measured work.
        quantize: The edge's weights. Default: int8, or a bundle's own.
        runtime: onnx adds a file for ONNX Runtime to LiteRT's.
        prompts: Makes SigLIP or CLIP a classifier: a file with a prompt on each line.
        preprocessing: How a Keras ViT's pixels are scaled: raw, unit, tf or torch.
    """
    role = RUNTIMES[check_name(runtime)].role
    source = BundleFolder.open(model) if BundleFolder.is_at(model) else None
    if source is None and out is None:
        raise ValueError(f"--out must name the folder to write, as {model} is not a bundle")
    if source and prompts:
        raise ValueError(f"--prompts needs a SigLIP or CLIP checkpoint. Received: {model}")
    if source and preprocessing:
        raise ValueError(f"A bundle keeps its preprocessing. Received: {preprocessing=}")
    if source and source.has(role) and not (out or quantize or device_out):
        raise ValueError(f"{model} is a bundle already: give --device-out, --out or a new runtime")
    out = out or Path(model)
    check_destination(out)
    if device_out:
        check_device_folder(out, device_out)
    default = source.manifest.quantize if source else "int8"
    precision = None if quantize == "none" else quantize or default

    if source:
        bundle = Bundle(model).export(out, quantize=precision, runtime=runtime, replace=replace)
    else:
        from keras_janus.datasets.prompts import read_prompts

        texts = read_prompts(prompts) if prompts else None  # Before the slow imports.
        from keras_janus.export.bundles import export_bundle, load_model
        from keras_janus.export.stages import check_runtime

        check_runtime(runtime)
        vit = load_model(model, texts, preprocessing)
        bundle = Bundle(export_bundle(vit, out, precision, runtime=runtime, replace=replace))
    written = BundleFolder.open(out).manifest
    if not source or source.manifest != written or not out.samefile(model):
        roles = written.files.keys() & {role, weights_role(role)}
        size = sum((out / written.files[x].name).stat().st_size for x in roles)
        say(f"Wrote {out}. Its {precision or 'float32'} edge model takes {size / 1e6:.1f} MB.")
    if device_out:
        bundle.write_device_copy(device_out)
        say(f"Wrote {device_out}. There, install it with: pip install -r requirements.txt")


def tflite(
    model: Positional[str],
    /,
    *,
    out: Path,
    quantize: Literal["none", "float16", "int8"] = "none",
    cost: Annotated[float | None, option(group="Plan")] = None,
    alpha: Annotated[float | None, option(group="Plan")] = None,
    point: Annotated[int | None, option(converter=exact_number, group="Plan")] = None,
    variant: Annotated[str | None, option(group="Plan")] = None,
) -> None:
    """Unlike `Bundle.write_tflite`, it also takes a model that is in no bundle.

    Args:
        model: A bundle, a hub id, a checkpoint folder or a .keras file.
        out: The .tflite file to write.
        quantize: The weights: int8 suits CPUs, and float16 GPUs.
        cost: Prune to at most this share of the work.
        alpha: Prune by the paper's schedule.
        point: Write only the blocks up to this one, as an edge half.
        variant: Write this one of a bundle's networks, by its name in `info`. The default is a
            default cascade's small network, and "exported" is the large model.
    """
    from keras_janus.export.bundle_tflite import write_portable

    source = BundleFolder.open(model) if BundleFolder.is_at(model) else model
    precision = None if quantize == "none" else quantize
    size = write_portable(source, out, variant, cost, alpha, point, precision).stat().st_size
    from keras_janus.export.metadata import DESCRIPTION_FILE

    told = json.loads(zipfile.Path(out, DESCRIPTION_FILE).read_bytes())
    part = told.get("variant") or (
        f"blocks 1 to {point}" if told["point"] <= told["num_layers"] else "the whole model"
    )
    say(f"Wrote {out}: {part}, with {precision or 'float32'} weights, in {size / 1e6:.1f} MB.")


def info(bundle: BundlePath, /, *, as_json: AsJson = False) -> None:
    """A damaged bundle is described as far as it can be, and makes the exit status 1."""
    told = Bundle(bundle).info()
    if as_json:
        print(json.dumps(told))
    else:
        _print_model(told)
        _print_files(told)
        _print_levels(told)
        if told["lessons"]:
            print("\nLessons. Those that were taught here keep a copy of their picture.\n")
            places = {name: str(index) for index, name in enumerate(told["classes"])}
            print_table(
                ["Class", "Index", "Lessons"],
                ([k, places[k], str(x)] for k, x in told["lessons"].items()),
            )
    if problems := [file["problem"] for file in told["files"] if file["problem"]]:
        raise ValueError(problems[0])


def _print_model(told: Row) -> None:
    model, scaling, labels = told["architecture"], told["preprocessing"], told["labels"]
    say(
        f"Model:    {model['num_layers']} blocks of width {model['hidden_dim']}, "
        f"{told['num_tokens']} tokens, {model['pooling']} pooling"
    )
    cloud = "none, as this is a device copy" if told["device_copy"] else "float32"
    say(f"Weights:  on the edge {told['quantize'] or 'float32'}; in the cloud {cloud}")
    say(
        f"Input:    {_by(told['image_shape'])}, after a {scaling['interpolation']} resize to "
        f"{_by(scaling['resize'] or scaling['size'])}"
    )
    mean, std = (", ".join(f"{x:.4g}" for x in scaling[key]) for key in ("mean", "std"))
    say(f"Scaling:  mean {mean}; std {std}")
    taught = f"; with the lessons, {len(told['classes'])} classes" * bool(
        told["lessons"] and told["teachable"]
    )
    say(f"Output:   {told['num_outputs']} values, {told['output_kind']}{taught}")
    if labels:
        rest = f"; and {len(labels) - _LABELS_SHOWN} more" * (len(labels) > _LABELS_SHOWN)
        shown = printable(f"Labels:   {'; '.join(labels[:_LABELS_SHOWN])}{rest}")
        print(textwrap.fill(shown, 100, subsequent_indent=" " * len("Labels:   ")))
    say(f"Answers:  as the model {told['model']}, in results, events and updates")
    if told["device_copy"]:
        former = told["former_model"]
        kept = f"the model {former}, which `update --rollback` restores" if former else "none"
        say(f"Former:   {kept}")


def _print_files(told: Row) -> None:
    if damaged := [file["name"] for file in told["files"] if file["problem"]]:
        say(f"Damaged:  {', '.join(damaged)}")
    else:
        sizes = {file["role"]: file["bytes"] / 1e6 for file in told["files"]}
        say(f"Size:     {sum(sizes.values()):.1f} MB, with an edge model of {sizes['edge']:.1f} MB")
    version = told["format_version"]
    say(f"Versions: bundle format {version}, read by keras-janus {told['keras_janus']}")


def _print_levels(told: Row) -> None:
    task, levels = TASKS["softmax" if told["lessons"] else told["output_kind"]], told["levels"]
    names = short_names(level["variant"] for level in levels)
    print()
    print_table(
        ["Model", "Input", "Cost", task.heading, "At least", "Top-1", "Images"],
        (
            [
                names[level["variant"]],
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


@options_of(
    Settings,
    host=option("Any but a loopback address needs $KERAS_JANUS_TOKEN or --no-auth."),
    port=option("0 takes a free one.", least=0, most=65535),
    name=option("The model's name in the routes."),
    no_auth=option("Serve other machines without a token.", group="Access"),
    tls_cert=option("A PEM certificate chain.", group="Access"),
    tls_key=option("Its PEM private key.", group="Access"),
    cors_origin=option(
        "Let its pages call the server. May be repeated.", metavar="URL", group="Access"
    ),
    engine=option("keras (float32), litert, onnx, or auto: the fastest.", group="Runtime"),
    threads=option("The engine's threads. Default: one a core."),
    workers=option(
        "Frames computed side by side. Default: 2 on keras, else 1.", least=1, group="Load"
    ),
    max_queue=option("Frames held before a 503.", least=1, group="Load"),
    max_batch=option("Frames that Keras runs at once.", least=1, group="Load"),
    replicas=option("Run this many copies.", least=1, group=_RAY),
    max_replicas=option("Add copies under load, up to this.", least=1, group=_RAY),
    replica_gpus=option("GPUs for each copy.", least=0, group=_RAY),
    ray_address=option("Join this cluster. Default: start one here.", group=_RAY),
)
def serve(
    *bundles: Annotated[
        Positional[Path],
        option(
            "Folders written by `export`. A device reaches its own; the first is the default.",
            required=True,
        ),
    ],
    **options: Any,
) -> None:
    from keras_janus.cloud import ray_launch, server

    on_ray = options.keys() & {"replicas", "max_replicas", "replica_gpus", "ray_address"}
    (ray_launch if on_ray else server).serve(bundles, Settings(**options))
