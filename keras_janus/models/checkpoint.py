"""A checkpoint's configs and tensors, from a folder or the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
from safetensors import SafetensorError, safe_open

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_FLOATS = ("F64", "F32", "F16", "BF16")
_COMPILED = "_orig_mod."  # What `torch.compile` puts before the names of the module it wraps.
# The modules that transformers may wrap a backbone in, by its version and by the model's head.
_WRAPPERS = re.compile(r"^((vit|deit|dinov[23]\w*|videomae|(vision_|timm_)?model)\.)+")


class UnavailableError(FileNotFoundError):
    """A file could not be fetched, and may well exist."""


class Checkpoint:
    """Gives a checkpoint's JSON files and tensors, and keeps count of the tensors taken.

    A tensor has one name, whatever the backbone was wrapped in. `hub` holds `revision`, `token`
    and `cache_dir`, as `hf_hub_download` takes them.
    """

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
        self.cache_dir = hub.get("cache_dir")  # The one option that holds for other ids too.
        self._taken: set[str] = set()
        config = self.read_json("config.json")
        if config is None:
            raise ValueError(f"{self.name} is not a checkpoint: it has no config.json")
        self.config = config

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

    def read_json(self, *filenames: str) -> dict[str, Any] | None:
        """The object in the first of these files, or None if the checkpoint has none of them."""
        path = self.first(*filenames)
        return None if path is None else self._parse(path)

    def _parse(self, path: Path) -> dict[str, Any]:
        try:
            data = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path.name} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(data, dict):
            raise ValueError(f"{path.name} of {self.name} must hold a JSON object")
        return data

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Reports a config value of the wrong type as the checkpoint's fault."""
        try:
            yield
        except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"The config of {self.name} is malformed: {error!r}") from error

    @cached_property
    def tensors(self) -> dict[str, tuple[Path, str]]:
        """For each tensor's name, its file and its key there."""
        found: dict[str, tuple[Path, str]] = {}
        for path in self._weight_files():
            try:
                with safe_open(path, "numpy") as file:
                    keys = file.keys()
            except SafetensorError as error:
                raise ValueError(f"{path.name} of {self.name} is damaged: {error}") from error
            found |= {_WRAPPERS.sub("", key.replace(_COMPILED, "")): (path, key) for key in keys}
        return found

    def shape_of(self, name: str) -> tuple[int, ...]:
        path, key = self._home(name)
        with safe_open(path, "numpy") as file:
            return tuple(file.get_slice(key).get_shape())

    def _home(self, name: str) -> tuple[Path, str]:
        if name not in self.tensors:
            module = name.partition(".")[0]  # Its other tensors show what it is wrapped in.
            other = next((n for n in self.tensors if n.startswith(module)), None)
            wrapper = self.tensors[other][1].removesuffix(other) if other else ""
            raise ValueError(f"{self.name} lacks the tensor {wrapper}{name}")
        return self.tensors[name]

    def take(self, name: str, *shape: int) -> np.ndarray:
        """The tensor as float32. It must exist and have this shape, but for leading 1s."""
        path, key = self._home(name)
        with safe_open(path, "numpy") as file:
            if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
                raise self.unsupported(f"tensor {key} must be one of {_FLOATS}", dtype=dtype)
            tensor = file.get_tensor(key)
        if (1,) * len(shape) + tensor.shape != (1,) * tensor.ndim + shape:
            raise ValueError(
                f"Tensor {key} of {self.name} has shape {tensor.shape}, "
                f"but its config calls for {shape}"
            )
        self._taken.add(name)
        return tensor.astype(np.float32, copy=False).reshape(shape)

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        """Raises if a tensor was left, since the model would then compute something else.

        Tensors whose names start with one of `ignored` may be left.
        """
        left = self.tensors.keys() - self._taken
        if unused := sorted(self.tensors[name][1] for name in left if not name.startswith(ignored)):
            raise ValueError(
                f"{self.name} has {len(unused)} tensors that this architecture does not use: "
                + ", ".join(unused[:5])
            )

    def unsupported(self, rule: str, **received: Any) -> ValueError:
        """The error for a checkpoint that breaks `rule`."""
        values = ", ".join(f"{key}={value!r}" for key, value in received.items())
        return ValueError(f"Cannot load {self.name}: {rule}. Received: {values}")

    def _weight_files(self) -> list[Path]:
        found = self.first(WEIGHTS, INDEX)
        if found is None:
            files = self.folder.iterdir() if self.folder else ()
            pickles = sorted(path.name for path in files if path.suffix in _PICKLES)
            raise ValueError(
                f"{self.name} has no {WEIGHTS}. Pickled weights such as "
                f"{', '.join(pickles[:3]) or 'pytorch_model.bin'} can run code, and are never "
                "loaded: convert them to safetensors."
            )
        if found.name == WEIGHTS:
            return [found]
        index = self._parse(found)
        if not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{INDEX} of {self.name} has no weight_map")
        shards = []
        for shard in sorted(set(map(str, index["weight_map"].values()))):
            if Path(shard).name != shard:
                raise self.unsupported(f"each shard must lie beside {INDEX}", shard=shard)
            if (path := self.find(shard)) is None:
                raise ValueError(f"{self.name} lacks {shard}, which its {INDEX} lists")
            shards.append(path)
        return shards


def pair(size: Any) -> tuple[int, int]:
    """(height, width) from any of a config's spellings: a number, a list or a dict."""
    sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
    sides = sides if isinstance(sides, list | tuple) else [sides, sides]
    if len(sides) != 2 or not all(isinstance(side, int) for side in sides):
        raise TypeError(f"a size must be a number, or a height and a width. Received: {size!r}")
    return sides[0], sides[1]


def per_channel(value: Any, channels: int) -> tuple[float, ...]:
    """A config's mean or deviation, as one number for each channel."""
    values = np.ravel(value).astype(float)
    if len(values) != channels:  # One number for all, or a colour mean on a greyscale model.
        values = np.full(channels, values.mean())
    return tuple(values.tolist())
