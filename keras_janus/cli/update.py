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
    force: bool = False,
    allow_http: bool = False,
    ca_file: CaFile = None,
    as_json: AsJson = False,
) -> None:
    """Running clients follow the change.

    Args:
        device: A device copy, or an empty folder.
        source: A bundle's folder, or its URL on a static web server. The password for
            https://USER@HOST comes from $KERAS_JANUS_UPDATE_PASSWORD.
        rollback: Go back to the model before the last update.
        force: Take a model that is older than the device's, or that it was rolled back from.
        allow_http: Allow plain http beyond this machine. Anyone on the way can then choose the
            model, and read the password.
    """
    if rollback == (source is not None):
        given = "both" if rollback else "neither"
        raise ValueError(f"Give either --from or --rollback. Received: {given}")
    if source is None:
        done = roll_back(device)
    else:
        done = update_device(device, source, ca_file, allow_http=allow_http, force=force)
    if as_json:
        print(json.dumps(done))
    elif rollback:
        say(f"{device} is back at the model {done['model']}. The newer one is deleted.")
    else:
        state = "now" if done["changed"] else "still"
        fetched = f" Files fetched: {done['files']}, {done['bytes'] / 1e6:.1f} MB."
        say(f"{device} {state} has the model {done['model']}.{fetched * bool(done['files'])}")
