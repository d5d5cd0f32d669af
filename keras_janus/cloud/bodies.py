"""Reading request bodies within limits of size, memory and silence."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

from keras_janus.cloud.service import OverloadedError
from keras_janus.core.errors import TooLargeError

MAX_BODY_BYTES = 32 * 2**20
SILENCE_SECONDS = 10.0
# Bodies share one allowance from their first byte to their answer. Small ones get twice as much,
# so that a few senders of large files cannot shut out the devices.
MAX_HELD_BYTES = 256 * 2**20
SMALL_BODY_BYTES = 2**20


class Bodies:
    """The bodies of one event loop."""

    def __init__(self) -> None:
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[Request], Awaitable[bytes]]]:
        """Yields the call that reads a body, which counts as held until the block ends."""
        size = 0

        def hold(more: int) -> None:
            nonlocal size
            size += more
            self._held += more
            _check_size(size)
            limit = MAX_HELD_BYTES * (2 if size <= SMALL_BODY_BYTES else 1)
            if self._held > limit:
                raise OverloadedError(f"The requests in hand are past the limit of {limit} bytes")

        try:
            yield lambda request: _read(request, hold)
        finally:
            self._held -= size


async def _read(request: Request, hold: Callable[[int], None]) -> bytes:
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"Send the body uncompressed. Received: {encoding!r}")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as silence:
            async for chunk in request.stream():
                hold(len(chunk))
                body += chunk
                silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
        return bytes(body)
    except TimeoutError:
        message = f"The body stalled for {SILENCE_SECONDS:g} s"
        raise HTTPException(408, message, {"Connection": "close"}) from None
    finally:
        body.clear()  # An error's traceback would keep it.


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"The body is past the limit of {MAX_BODY_BYTES} bytes: {size}")
