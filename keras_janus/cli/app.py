"""The command's entry point. A command's module is imported only when it runs."""

import logging
import os
import platform
import sys
from typing import Any, cast

from cyclopts import App, CycloptsError, Group, Parameter

from keras_janus import __version__
from keras_janus.core.terminal import printable

DEBUG_VARIABLE = "KERAS_JANUS_DEBUG"

_ABOUT = """Vision models for small hardware, taught your own classes from a few photos.

It is built on three papers. Janus prunes a vision transformer's tokens, and splits it between a
device and a server. Gradient accumulation and MEC convolutions save memory, and are used from
Python."""

# Under each heading of the help, a command's `module:function` and its summary.
_COMMANDS = {
    "Make a model, and teach it": {
        "training:create": "Make a fast classifier of your own classes, from a few photos.",
        "demo:demo": "Show pruning, a split, and a link that slows and dies, on a sample photo.",
        "bundles:export": "Write a model as a bundle, which the other commands take.",
        "training:teach": "Add classes and corrections from a few photos, without TensorFlow.",
        "training:finetune": "Train a classifier for your own classes. Run it again to resume.",
        "bundles:info": "Describe a bundle, and check its files.",
    },
    "Run it": {
        "classify:classify": "Classify files or folders.",
        "watch:watch": "Follow a camera or a video.",
        "update:update": "Replace a device's model, or go back. Its lessons stay.",
        "bundles:serve": "Run the cloud half, by the Open Inference Protocol. SIGHUP reloads it.",
        "bundles:tflite": "Write one plan as a portable TFLite file, for phones and browsers.",
    },
    "Make it faster": {
        "training:add": "Add a cheaper network with the same classes, to answer first.",
        "training:distill": "Train cheap levels to imitate the model. Run it again to resume.",
        "training:remove": "Delete a network that `add` or `distill` stored, with its figures.",
        "measuring:calibrate": "Measure levels and codecs on your images. Run it again to resume.",
    },
    "Measure it": {
        "measuring:evaluate": "Measure each level's accuracy and time. The bundle is not changed.",
        "measuring:profile": "Fit this machine's latency model afresh, for the scheduler.",
        "measuring:simulate": "Compare scheduling policies on network traces or a constant link.",
    },
}


def _shown_default(value: object) -> Any:
    return str(value) if value else None


app = App(
    name="keras-janus",
    help=_ABOUT,
    help_flags="--help",
    version=f"keras-janus {__version__}",
    # As in other commands: no `--no-X` twins, no values read as JSON, the last of a repeated flag
    # wins, and a flag's value may begin with a hyphen.
    default_parameter=Parameter(
        negative=(),
        json_list=False,
        json_dict=False,
        allow_repeating=True,
        allow_leading_hyphen=True,
        show_default=_shown_default,
    ),
    group_arguments=Group("Arguments", sort_key=0),
    group_parameters=Group("Options", sort_key=1),
    group_commands=Group("Options"),
    result_action="return_int_as_exit_code_else_zero",
    print_error=False,
    exit_on_error=False,
)
for heading, commands in _COMMANDS.items():
    group = Group.create_ordered(heading)
    for place, (function, summary) in enumerate(commands.items()):
        app.command(f"keras_janus.cli.{function}", help=summary, group=group, sort_key=place)


def main() -> None:
    """Exits with 0, with 1 after an error, or with 2 if the arguments cannot be parsed."""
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
        status = app()
    except CycloptsError as error:
        print(f"Error: {printable(error)}\nAdd --help for the options.", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # As after `| head`. Python would report it again as it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, OSError, ImportError) as error:
        if debugging:
            raise
        sys.exit(f"Error: {printable(_explained(error))}")
    sys.exit(status if sys.argv[1:] else 2)


def _explained(error: Exception) -> str:
    if str(error).startswith("Cannot import module"):  # Cyclopts wraps what a command lacks.
        error = cast(Exception, error.__cause__)
    if isinstance(error, ModuleNotFoundError) and str(error).startswith("No module named"):
        return f"{error}. This needs the full keras-janus package, not a device copy's."
    return str(error)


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
