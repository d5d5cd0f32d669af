"""`keras-janus update`."""

import json
from pathlib import Path
from typing import Annotated

from keras_janus.cli.common import AsJson, CaFile, Positional, option
from keras_janus.core.terminal import say
from keras_janus.edge.updating import roll_back, update_device


def update(
    device: Positional[Path],
    /,
    *,
    source: Annotated[str | None, option(name="--from")] = None,
    rollback: bool = False,
    ca_file: CaFile = None,
    as_json: AsJson = False,
) -> None:
    """Running clients follow the change.

    Args:
        device: A device copy, or a new folder.
        source: A bundle's folder, or its URL on a static web server. The password for
            https://USER@HOST comes from $KERAS_JANUS_UPDATE_PASSWORD.
        rollback: Go back to the model before the last update.
    """
    if rollback == (source is not None):
        given = "both" if rollback else "neither"
        raise ValueError(f"Give either --from or --rollback. Received: {given}")
    done = roll_back(device) if source is None else update_device(device, source, ca_file)
    fetched = f" Files fetched: {done['files']}, {done['bytes'] / 1e6:.1f} MB." * bool(
        done["files"]
    )
    if as_json:
        print(json.dumps(done))
    elif rollback:
        say(f"{device} is back at the model {done['model']}. The newer one is deleted.")
    else:
        state = "now" if done["changed"] else "still"
        say(f"{device} {state} has the model {done['model']}.{fetched}")
