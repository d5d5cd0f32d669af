"""The command's entry point. Commands import their machinery only when they run."""

import logging
import os
import platform
import sys
from typing import Annotated

import typer

from keras_janus import __version__
from keras_janus.cli import (
    add,
    calibrate,
    classify,
    demo,
    distill,
    evaluate,
    export,
    finetune,
    info,
    profile,
    remove,
    serve,
    simulate,
    teach,
    tflite,
    update,
    watch,
)
from keras_janus.core.terminal import printable

DEBUG_VARIABLE = "KERAS_JANUS_DEBUG"

app = typer.Typer(
    help="Run a vision transformer split between a small device and a server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    export.export,
    teach.teach,
    add.add,
    remove.remove,
    tflite.tflite,
    info.info,
    classify.classify,
    watch.watch,
    update.update,
    serve.serve,
    profile.profile,
    calibrate.calibrate,
    distill.distill,
    finetune.finetune,
    evaluate.evaluate,
    simulate.simulate,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"keras-janus {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    debugging = bool(os.environ.get(DEBUG_VARIABLE))
    if not debugging:
        _silence_native_logs()
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves oneDNN off without AVX-512, where it still trains half again as fast.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A file's name need not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    logger = logging.getLogger("keras_janus")
    logger.addHandler(_StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="keras-janus")
    except (ValueError, OSError, ImportError) as error:
        if debugging:
            raise
        message = str(error)
        if isinstance(error, ModuleNotFoundError) and message.startswith("No module named"):
            message += ". This needs the full keras-janus package, not a device copy's."
        sys.exit(f"Error: {printable(message)}")


class _StderrHandler(logging.Handler):
    # Looks `sys.stderr` up each time, since a progress bar stands in for it while it is drawn.
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno > logging.INFO else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _silence_native_logs() -> None:
    """TensorFlow and LiteRT write notices straight to descriptor 2, whatever their log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
