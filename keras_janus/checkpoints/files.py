"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any


class UnavailableError(FileNotFoundError):
    """A file could not be fetched, and may well exist."""


class Files:
    """`hub` holds `revision`, `token` and `cache_dir`, as `hf_hub_download` takes them."""

    def __init__(self, preset: str | os.PathLike[str], **hub: Any) -> None:
        self.name = os.fspath(preset)
        path = Path(self.name).expanduser()
        self.folder = path if path.is_dir() else None
        spelled_as_path = self.name.startswith((".", "/", "~")) or isinstance(preset, os.PathLike)
        if self.folder is None and (spelled_as_path or path.exists()):
            raise FileNotFoundError(f"There is no checkpoint folder at {self.name}")
        self._hub = {key: value for key, value in hub.items() if value is not None}
        if self.folder and "revision" in self._hub:
            raise ValueError(
                f"`revision` is for a hub id, and {self.name} is a folder. "
                f"Received: revision={hub['revision']!r}"
            )

    @property
    def cache(self) -> dict[str, Any]:
        """The options that hold for another repository too."""
        return {key: value for key, value in self._hub.items() if key == "cache_dir"}

    def find(self, filename: str) -> Path | None:
        """The file, or None if it is known not to exist."""
        if self.folder is not None:
            path = self.folder / filename
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        repository = self.name.removeprefix("hf://")
        place = {key: value for key, value in self._hub.items() if key != "token"}
        try:
            # The cache remembers the hub's "not found" for each commit, which serves offline.
            # config.json is fetched first, and so has settled which commit is meant.
            cached = try_to_load_from_cache(repository, filename, **place)
            if filename != "config.json" and not isinstance(cached, str | None):
                return None
            return Path(hf_hub_download(repository, filename, **self._hub))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, ValueError, OSError) as error:
            cause = str(error).strip().splitlines()[0]
            if isinstance(error, errors.RepositoryNotFoundError):
                cause += " Check the id; a private or gated model needs `token` or HF_TOKEN."
            raise UnavailableError(
                f"{self.name} is not a folder, and fetching its {filename} from the Hugging Face "
                f"hub failed: {cause}"
            ) from error

    def first(self, *filenames: str) -> Path | None:
        """The first of these alternatives that can be had, or None if none of them exists."""
        failures = []
        for filename in filenames:
            try:
                if path := self.find(filename):
                    return path
            except UnavailableError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return None
