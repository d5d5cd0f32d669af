"""The commands that train a model, teach a bundle, and add or remove its networks."""

import logging
import shlex
import time
from pathlib import Path
from typing import Annotated, Any

from keras_janus.api import Bundle, Row
from keras_janus.bundle.device import check_device_folder
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.common import (
    AsJson,
    BundlePath,
    DeviceOut,
    FileColumn,
    LabelColumn,
    Positional,
    option,
    options_of,
    parse_regions,
    print_json,
    print_table,
    task_of,
    updated,
)
from keras_janus.core.checks import positive_number, share
from keras_janus.core.files import check_output_file, output_file, staged
from keras_janus.core.task import SOFTMAX
from keras_janus.core.terminal import cost_text, say

logger = logging.getLogger("keras_janus")

_MOST_SHOWN, _MOST_NAMED, _AMPLE_UNLABELLED = 100, 8, 200
_TAUGHT_FROM = {"unlabelled", "images", "known"}  # Any of these flags calls `Bundle.teach`.
_STORED = "Stored lessons"

Region = Annotated[str | None, option("Learn only this part of each: L,T,R,B.")]


@options_of(Bundle.create)
def create(
    path: Annotated[Positional[Path], option("The bundle folder to write.", metavar="OUT")],
    /,
    *,
    region: Region = None,
    device_out: DeviceOut = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    part = next(iter(parse_regions([region]).values())) if region else None
    if device_out:
        check_device_folder(path, device_out)
    bundle = Bundle.create(path, region=part, **options)
    photos = options.get("unlabelled") or options["images"]
    classes = BundleFolder.open(bundle).classes
    report = bundle.report(photos, threads=options.get("threads"))
    if device_out:
        bundle.write_device_copy(device_out)
    if as_json:
        print_json([{"classes": classes, **(report or {})}])
        return
    shown = ", ".join(classes[:_MOST_NAMED]) + ", ..." * (len(classes) > _MOST_NAMED)
    say(f"Wrote {path}, with {len(classes)} classes: {shown}")
    if report:
        _print_cascade(report)
    else:
        say("There are too few photos to measure a cascade on, so the large model answers alone.")
    print()
    say(f"Next: keras-janus classify {shlex.quote(str(path))} PHOTO")


def _print_cascade(report: Row) -> None:
    print()
    if report["accuracy"] is not None:
        low, high = report["accuracy_interval"]
        figures = f"{report['accuracy']:.1%} ({low:.0%} to {high:.0%})"
        print(f"Accuracy:       {figures}, on labelled photos left out")
    print(f"Agreement:      {report['agreement']:.1%} with the large model alone")
    print(f"Second passes:  {report['second_share']:.0%} of frames go on to the large model")
    if "frames_a_second" in report:
        both, one = report["frames_a_second"], report["model_frames_a_second"]
        print(f"Speed:          {both:.1f} frames a second here; the large model alone, {one:.1f}")
    if missing := report["classes_without_photos"]:
        say(f"No photo shows {len(missing)} of the classes, such as {missing[0]!r}: teach it some.")
    if (used := report["unlabelled_used"]) < _AMPLE_UNLABELLED:
        print(
            f"\nIt has learned from {used} photos without labels. A few hundred from the place of "
            "use\ncan halve the second passes, and add accuracy: teach BUNDLE --unlabelled DIR"
        )


@options_of(Bundle.teach)
def teach(
    bundle: BundlePath,
    /,
    *,
    region: Region = None,
    forget: Annotated[
        list[str] | None,
        option("Delete this label's lessons. May be repeated.", metavar="LABEL", group=_STORED),
    ] = None,
    forget_images: Annotated[
        Path | None, option("Delete the lessons of this photo or folder.", group=_STORED)
    ] = None,
    copy_to: Annotated[
        Path | None, option("Write the pictures here, as class folders.", group=_STORED)
    ] = None,
    device_out: DeviceOut = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    teaches, forgets = options.keys() & _TAUGHT_FROM, forget or forget_images
    if not (teaches or forgets or copy_to):
        raise ValueError(
            "Give --images, --unlabelled, --forget, --forget-images, --known or --copy-to"
        )
    if teaches and forgets:
        raise ValueError("--forget goes in a command of its own, without --images or --known")
    if "images" not in options and ("label" in options or (region and "unlabelled" not in options)):
        raise ValueError("--label and --region describe --images, which is missing")
    tell = logger.info if as_json else say
    part = next(iter(parse_regions([region]).values())) if region else None
    with updated(bundle, device_out) as opened:
        if teaches:
            show = print_json if as_json else _print_classes
            if rows := opened.teach(region=part, **options):
                show(rows)
            if not as_json and (report := opened.report()):
                _print_cascade(report)
        if copy_to:
            tell(f"Wrote {opened.write_lessons(copy_to)} pictures to {copy_to}.")
        if forgets:
            count = opened.forget(*forget or (), images=forget_images)
            tell(f"Deleted {count} {'lesson' if count == 1 else 'lessons'}, with any pictures.")


def _print_classes(rows: list[Row]) -> None:
    print("Classes, the weakest first. `Right` is for photos that were left out in turn.\n")
    shown = sorted(rows, key=lambda x: (not x["lessons"], x["recall"] or 0))[:_MOST_SHOWN]
    print_table(
        ["Class", "Taken for", "Lessons", "Photos", "Right"],
        (
            [
                x["label"],
                x["taken_for"] or "",
                *(str(x[key]) for key in ("lessons", "photos")),
                SOFTMAX.figure(x["recall"]),
            ]
            for x in shown
        ),
        text=2,
    )
    if len(rows) > len(shown):
        print(f"And {len(rows) - len(shown)} more, which --json prints.")
    if tried := [x for x in rows if x["recall"] is not None]:
        right = sum(x["recall"] * x["photos"] for x in tried) / sum(x["photos"] for x in tried)
        print(f"\nIn all, {right:.1%} were right. Photos of one session overstate that.")


@options_of(Bundle.add)
def add(
    bundle: BundlePath, model: Positional[str], /, *, device_out: DeviceOut = None, **options: Any
) -> None:
    with updated(bundle, device_out) as opened:
        level = opened.add(model, **options)
    say(f"Added {level['variant']} to {bundle}. It does {level['cost']:.1%} of the model's work.")
    if level["images"]:
        say(
            f"It gives the model's answer for {level['agreement']:.1%} of {level['images']} images."
        )
    if str(BundleFolder.open(bundle).manifest.frozen) == level["variant"]:
        say("Next, have the model teach it: `teach` with `--unlabelled`.")
    else:
        say("Next, run `calibrate`, and then `classify` with `--mean-cost`.")


@options_of(Bundle.remove)
def remove(
    bundle: BundlePath, variant: Positional[str], /, *, device_out: DeviceOut = None
) -> None:
    with updated(bundle, device_out) as opened:
        opened.remove(variant)
    say(f"Removed {variant} from {bundle}.")


@options_of(Bundle.distill)
def distill(bundle: BundlePath, /, *, device_out: DeviceOut = None, **options: Any) -> None:
    student = options.get("student")
    with updated(bundle, device_out) as opened:
        rows = opened.distill(**options)
        task, shares = task_of(bundle), ("agreement", "agreement_at_least", "before")
        print(f"On {rows[0]['images']} held-out images:\n")
        print_table(
            ["Model", "Cost", task.heading, "At least", "Before", "Kept"],
            (
                [
                    row["variant"],
                    cost_text(row["cost"]),
                    *(task.figure(row[key]) for key in shares),
                    "yes" if row["kept"] else "no",
                ]
                for row in rows
            ),
        )
        print("\n`Before` is the best that the bundle did at that cost.")
        print("Images that the model itself was trained on inflate these figures.")
        if student is not None and not rows[0]["kept"]:
            raise ValueError(
                "The student hardly agrees with the model, or is no closer to it than what "
                f"{bundle} has at its cost, so it is unchanged. More --minutes go on with this "
                "training. Or try more images, or check --preprocessing and the labels."
            )
        if not any(row["kept"] for row in rows):
            raise ValueError(
                f"No trained level beat what {bundle} has at its cost, so it is unchanged. More "
                "--minutes go on with this training. Or try more images, or a lower cost."
            )
    say(f"Distilled {bundle}.")
    if student is not None:
        say("Next, run `calibrate` on other images, and then `classify` with `--mean-cost`.")


def finetune(
    model: Positional[str | None] = None,
    /,
    *,
    images: Path,
    out: Path,
    validation: Path | None = None,
    cost: float | None = None,
    minutes: float = 30,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
) -> None:
    """Everything that can be checked is checked before TensorFlow is imported.

    Args:
        model: A hub id, checkpoint folder or .keras file. Default: SigLIP-B/16.
        images: A folder for each class, or a labelled CSV.
        out: The .keras file to write.
        validation: Held-out images. Default: the validation split, or a tenth.
        cost: Train pruned, to at most this share of the work.
        minutes: The most time to take.
    """
    started = time.monotonic()
    from keras_janus.training.planning import read_labelled

    positive_number("--minutes", minutes)
    if cost is not None:
        share("--cost", cost)
    check_output_file("--out", out, [Path(x) for x in (model, images, validation) if x])
    if out.suffix != ".keras":
        raise ValueError(f"--out must end in .keras. Received: {out}")
    data = read_labelled(images, validation, file_column=file_column, label_column=label_column)
    with staged(out.parent) as probe:  # Half an hour later is too late to find it unwritable.
        probe.touch()
    from keras_janus.training.finetune import trained_classifier

    with (
        trained_classifier(model, data, cost, minutes, started, say) as classifier,
        output_file(out, ".keras") as scratch,
    ):
        classifier.save(scratch)
    say(f"Wrote {out}. Next: keras-janus export {out} --out bundle")
