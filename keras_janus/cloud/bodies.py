"""Reading request bodies within limits of size, memory and silence."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request

from keras_janus.cloud.service import OverloadedError
from keras_janus.core.errors import TooLargeError

MAX_BODY_BYTES = 32 * 2**20
SILENCE_SECONDS = 10.0
# Unfinished uploads share one allowance. Small ones are never refused for it, so that a few slow
# senders of large files cannot shut out the devices.
MAX_UPLOADING_BYTES = 256 * 2**20
SMALL_BODY_BYTES = 2**20


class Bodies:
    """The uploads of one event loop."""

    def __init__(self) -> None:
        self._uploading = 0

    async def read(self, request: Request) -> bytes:
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise HTTPException(415, f"Send the body uncompressed. Received: {encoding!r}")
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(SILENCE_SECONDS) as silence:
                async for chunk in request.stream():
                    body += chunk
                    self._uploading += len(chunk)
                    _check_size(len(body))
                    if len(body) > SMALL_BODY_BYTES and self._uploading > MAX_UPLOADING_BYTES:
                        raise OverloadedError(
                            f"Uploads in progress are past the limit of {MAX_UPLOADING_BYTES} bytes"
                        )
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
        except TimeoutError:
            message = f"The body stalled for {SILENCE_SECONDS:g} s"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        finally:
            self._uploading -= len(body)
        return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"The body is past the limit of {MAX_BODY_BYTES} bytes: {size}")
