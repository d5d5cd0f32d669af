"""Opening an input with whichever PyAV is installed."""

import warnings
from typing import Any


def open_container(source: Any, **arguments: Any) -> Any:
    """`av.open`, for reading. A title or a comment that is not UTF-8 does no harm."""
    import av

    if int(av.__version__.partition(".")[0]) < 19:  # Later ones accept any bytes, and have no flag.
        arguments["metadata_errors"] = "replace"
    # Which options apply shows only after any redirect, and the notice would print their values.
    warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)
    return av.open(source, "r", **arguments)
