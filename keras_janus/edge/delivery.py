"""Delivering events in order and at least once, through outages and restarts."""

import hashlib
import itertools
import json
import logging
import os
import re
import sqlite3
import threading
from collections import deque
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import filelock
import platformdirs

from keras_janus.core.http import HttpClient, HttpError, without_secrets
from keras_janus.edge.events import utc_text

logger = logging.getLogger("keras_janus")

TOKEN_VARIABLE = "KERAS_JANUS_WEBHOOK_TOKEN"
MAX_WAITING = 10_000
PATIENCE_SECONDS = 10.0
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS, _LONGEST_ASKED_SECONDS = 0.25, 8.0, 3600.0
_IDLE_SECONDS, _GOODBYE_SECONDS = 0.2, 2.0
# These are about the event. Any other failure may be mended at the receiver, so it is tried again.
_REFUSALS = (400, 413, 422)
# 409 means "still processing". A receiver that means "duplicate" must not block the queue for good.
_MOST_CONFLICTS = 50
# A commit then waits for no disk. It outlasts a kill at once, and a power cut once it is flushed.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS waiting (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS started (key TEXT PRIMARY KEY, json TEXT NOT NULL);
"""

Payload = dict[str, Any]


class RefusedError(Exception):
    """The receiver will never take this event, though it may take the next."""


class Receiver:
    """After `open`, only its outbox's thread calls it. An `OSError` asks for another try.

    `kind` labels metrics, `name` is safe to show, and `key` finds its queue after a restart.
    """

    kind: str
    name: str
    key: str

    def open(self, slot: int) -> None:
        """`slot` is 0, unless other processes have the same `key`."""

    def keep_alive(self) -> None:
        """Is called before each event, and several times a second while there is none."""

    def send(self, payload: Payload) -> None:
        """Returns once the receiver has it."""
        raise NotImplementedError

    def close(self) -> None:
        """Says goodbye."""


class Outbox:
    """A bounded queue before one receiver, emptied by a thread of its own, so `put` never waits.

    `lost` counts the events that overflowed, were refused, or were left with no copy on disk.
    """

    def __init__(self, receiver: Receiver) -> None:
        self.receiver, self.lost = receiver, 0
        self._journal = _Journal(receiver.key)
        self._queue = deque(self._journal.waiting)  # The first is being sent.
        self._changed, self._closed, self._overflowing = threading.Condition(), False, False
        if self._queue:
            logger.info("Events that still wait for %s: %d", receiver.name, len(self._queue))
        for start in self._journal.started:  # The last process was killed.
            now = utc_text(datetime.now(UTC))
            self.put(start | {"kind": "end", "reason": "stopped", "time": now})
        receiver.open(self._journal.slot)
        self._thread = threading.Thread(target=self._run, name="keras-janus-outbox", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def put(self, payload: Payload) -> None:
        with self._changed:
            self._queue.append(payload)
            self._journal.add(payload)
            if len(self._queue) > MAX_WAITING:
                self._journal.remove(self._queue[1])
                del self._queue[1]
                self.lost += 1
                if not self._overflowing:
                    self._overflowing, told = True, (MAX_WAITING, self.receiver.name)
                    logger.warning("%d events wait for %s, so the oldest are dropped", *told)
            self._changed.notify_all()

    def close(self) -> None:
        """Goes on delivering until none has gone for `PATIENCE_SECONDS`."""
        try:
            with self._changed:
                while self._queue and self._changed.wait(PATIENCE_SECONDS):
                    pass
        finally:  # Also if Ctrl-C cuts the wait short.
            with self._changed:
                self._closed = True
                self._journal.close()
                self._changed.notify_all()
            name = self.receiver.name
            if self._journal.has_failed:
                self.lost += self.waiting
            elif self.waiting:
                logger.warning("Events kept for %s until the next start: %d", name, self.waiting)
            if self.lost:
                logger.warning("Events that never reached %s: %d", name, self.lost)
            self._thread.join(_GOODBYE_SECONDS)

    def _run(self) -> None:
        wait, causes, name = 0.0, set[str](), self.receiver.name
        while not self._closed:
            try:
                self._deliver_next()
            except OSError as error:
                if str(error) not in causes and not self._closed:
                    logger.warning("Cannot deliver to %s (%s). Events wait for it", name, error)
                causes.add(str(error))
                wait = min(2 * wait or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
                asked = min(getattr(error, "retry_after", 0), _LONGEST_ASKED_SECONDS)
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, max(wait, asked))
            else:
                if wait:
                    logger.info("%s takes events again", name)
                wait, causes = 0.0, set()
        self.receiver.close()

    def _deliver_next(self) -> None:
        self.receiver.keep_alive()
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, _IDLE_SECONDS)
            if self._closed or not self._queue:
                return
            payload, refused = self._queue[0], False
        try:
            self.receiver.send(payload)
        except RefusedError as error:
            logger.warning("%s refused an event (%s), which is dropped", self.receiver.name, error)
            refused = True
        with self._changed:
            if self._closed:
                return
            self._journal.remove(self._queue.popleft())
            self.lost += refused
            if self._overflowing and not self._queue:
                self._overflowing, told = False, (self.receiver.name, self.lost)
                logger.warning("%s has caught up. Events lost so far: %d", *told)
            self._changed.notify_all()


class _Journal:
    """A queue's copy on disk, with the starts that have no end yet. A disk's failure never raises.

    A process takes the first `slot` that no other holds, and with it all that was left there.
    """

    def __init__(self, key: str) -> None:
        self.slot, self.has_failed = 0, False
        self.waiting: list[Payload] = []
        self.started: list[Payload] = []
        self._database: sqlite3.Connection | None = None
        self._held = ExitStack()
        # Where a service's user has no home, this variable names a folder that it may write.
        home = os.environ.get("KERAS_JANUS_CACHE") or platformdirs.user_state_dir("keras_janus")
        self._path = Path(home, "events")
        try:
            self._open(self._path, short_hash(key))
        except (OSError, sqlite3.Error) as error:
            self._fail(error)

    def add(self, payload: Payload) -> None:
        text = json.dumps(payload)
        change: tuple[str, ...]
        if payload["kind"] == "start":
            change = "INSERT OR REPLACE INTO started VALUES (?, ?)", payload["id"], text
        else:
            change = "DELETE FROM started WHERE key = ?", payload["id"]
        self._commit(("INSERT OR REPLACE INTO waiting VALUES (?, ?)", _key(payload), text), change)

    def remove(self, payload: Payload) -> None:
        self._commit(("DELETE FROM waiting WHERE key = ?", _key(payload)))

    def close(self) -> None:
        self._held.close()

    def _open(self, folder: Path, name: str) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for slot in itertools.count():
            with suppress(filelock.Timeout):
                self._held.enter_context(filelock.FileLock(folder / f"{name}-{slot}.lock", 0))
                break
        self.slot, self._path = slot, folder / f"{name}-{slot}.sqlite"
        database = sqlite3.connect(self._path, check_same_thread=False)
        self._held.enter_context(closing(database)).executescript(_SCHEMA)
        for table, payloads in (("waiting", self.waiting), ("started", self.started)):
            rows = database.execute(f"SELECT json FROM {table} ORDER BY rowid")
            payloads += [json.loads(text) for (text,) in rows]
        self._database = database

    def _commit(self, *statements: tuple[str, ...]) -> None:
        if self._database:
            try:
                with self._database:
                    for statement, *values in statements:
                        self._database.execute(statement, values)
            except sqlite3.Error as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not self.has_failed:
            logger.warning("Cannot keep events on disk, in %s: %s", self._path, error)
        self.has_failed = True
        if type(error) is sqlite3.DatabaseError:  # It is damaged. The next start gets a new one.
            with suppress(OSError):
                self._path.replace(self._path.with_suffix(".damaged"))


class Webhook(Receiver):
    """Posts events as JSON, each on a connection of its own."""

    kind = "webhook"

    def __init__(self, url: str, ca_file: Path | None = None) -> None:
        self._url, self.name = url, without_secrets(url)
        self.key = url.partition("?")[0]  # A token there may be changed while events wait.
        if split_url("--webhook", url, ("http", "https"), TOKEN_VARIABLE).username is not None:
            raise ValueError(
                f"--webhook takes no user, but a bearer token in ${TOKEN_VARIABLE}. "
                f"Received a user before {self.name}"
            )
        self._http = HttpClient(PATIENCE_SECONDS, ca_file=ca_file, also_system=True)
        self._conflicts = 0
        self._headers = {"Content-Type": "application/json"}
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            if not re.fullmatch(r"[ -~]+", token):
                raise ValueError(f"${TOKEN_VARIABLE} must be one line of ASCII")
            self._headers["Authorization"] = f"Bearer {token}"

    def send(self, payload: Payload) -> None:
        headers = self._headers | {"Idempotency-Key": _key(payload)}
        try:
            self._http.post(self._url, json.dumps(payload).encode(), headers)
        except HttpError as error:
            self._conflicts += error.status == 409
            if error.status not in _REFUSALS and self._conflicts < _MOST_CONFLICTS:
                raise
            self._conflicts = 0
            raise RefusedError(str(error)) from None
        self._conflicts = 0


def short_hash(*texts: str) -> str:
    return hashlib.sha256(os.fsencode("\n".join(texts))).hexdigest()[:16]


def _key(payload: Payload) -> str:
    return f"{payload['id']}-{payload['kind']}"


def split_url(flag: str, url: str, schemes: tuple[str, ...], variable: str) -> SplitResult:
    """`variable` is where the password belongs."""
    received = f"Received: {flag} {without_secrets(url):.200}"
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        usable = all([parts.scheme in schemes, host, parts.port != 0, re.fullmatch("[!-~]+", url)])
    except ValueError:  # Its message may quote a password.
        usable = False
    if not usable:
        raise ValueError(
            f"{flag} takes a URL that starts with {' or '.join(f'{x}://' for x in schemes)} and a "
            f"host, with no password, and with %XX for a space or what is not ASCII. {received}"
        )
    if parts.password is not None:
        raise ValueError(
            f"Other users of the machine can see {flag}'s URL, so put its secret in ${variable}. "
            + received
        )
    return parts
