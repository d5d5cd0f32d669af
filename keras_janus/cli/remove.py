"""`keras-janus remove`."""

from typing import Annotated

import typer

from keras_janus.cli.common import BundleArgument, DeviceOut, updated
from keras_janus.core.terminal import say


def remove(
    bundle: BundleArgument,
    variant: Annotated[str, typer.Argument(help="A student or added network, as `info` names it.")],
    device_out: DeviceOut = None,
) -> None:
    """Delete a network that `add` or `distill` stored, with its figures."""
    with updated(bundle, device_out) as opened:
        opened.remove(variant)
    say(f"Removed {variant} from {bundle}.")
