"""`keras-janus finetune`."""

import time
from pathlib import Path

from keras_janus.cli.common import FileColumn, LabelColumn, Positional
from keras_janus.core.checks import positive_number, share
from keras_janus.core.files import check_output_file, output_file, staged
from keras_janus.core.terminal import say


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
    from keras_janus.training.classes import read_labelled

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
