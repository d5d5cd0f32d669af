"""A checkpoint's files, from a folder or the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
from safetensors import SafetensorError, safe_open

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """Gives a checkpoint's JSON files and tensors, and keeps count of the tensors taken."""

    def __init__(self, preset: str | os.PathLike[str]) -> None:
        self.name = os.fspath(preset)
        path = Path(self.name).expanduser()
        self._folder = path if path.is_dir() else None
        spelled_as_path = self.name.startswith((".", "/", "~")) or isinstance(preset, os.PathLike)
        if self._folder is None and (spelled_as_path or path.exists()):
            raise FileNotFoundError(f"There is no checkpoint folder at {self.name}")
        self._homes: dict[str, Path] = {}
        self._taken: set[str] = set()
        config = self.read_json("config.json")
        if config is None:
            raise ValueError(f"{self.name} is not a checkpoint: it has no config.json")
        self.config = config

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The file's object, or None if the checkpoint has no such file."""
        path = self._find(filename)
        if path is None:
            return None
        try:
            data = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{filename} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(data, dict):
            raise ValueError(f"{filename} of {self.name} must hold a JSON object")
        return data

    @property
    def tensor_names(self) -> set[str]:
        if not self._homes:
            for path in self._weight_files():
                try:
                    with safe_open(path, "numpy") as file:
                        self._homes |= dict.fromkeys(file.keys(), path)
                except SafetensorError as error:
                    raise ValueError(f"{path.name} of {self.name} is damaged: {error}") from error
        return set(self._homes)

    def take(self, name: str, *shape: int) -> np.ndarray:
        """The tensor as float32. It must exist and have this shape."""
        if name not in self.tensor_names:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        with safe_open(self._homes[name], "numpy") as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
                raise self.unsupported(f"tensor {name} must be one of {_FLOATS}", dtype=dtype)
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(
                f"Tensor {name} of {self.name} has shape {tensor.shape}, "
                f"but its config calls for {shape}"
            )
        self._taken.add(name)
        return tensor.astype(np.float32, copy=False)

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        """Raises if a tensor was left, since the model would then compute something else.

        Tensors whose names start with one of `ignored` may be left.
        """
        if unused := sorted(
            n for n in self.tensor_names - self._taken if not n.startswith(ignored)
        ):
            raise ValueError(
                f"{self.name} has {len(unused)} tensors that this architecture does not use: "
                + ", ".join(unused[:5])
            )

    def unsupported(self, rule: str, **received: Any) -> ValueError:
        """The error for a checkpoint that breaks `rule`."""
        values = ", ".join(f"{key}={value!r}" for key, value in received.items())
        return ValueError(f"Cannot load {self.name}: {rule}. Received: {values}")

    def _weight_files(self) -> list[Path]:
        if whole := self._find(WEIGHTS):
            return [whole]
        index = self.read_json(INDEX)
        if index is None:
            files = self._folder.iterdir() if self._folder else ()
            pickles = sorted(path.name for path in files if path.suffix in _PICKLES)
            raise ValueError(
                f"{self.name} has no {WEIGHTS}. Pickled weights such as "
                f"{', '.join(pickles[:3]) or 'pytorch_model.bin'} can run code, and are never "
                "loaded: convert them to safetensors."
            )
        if not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{INDEX} of {self.name} has no weight_map")
        shards = []
        for shard in sorted(set(map(str, index["weight_map"].values()))):
            if Path(shard).name != shard:
                raise self.unsupported(f"each shard must lie beside {INDEX}", shard=shard)
            if (path := self._find(shard)) is None:
                raise ValueError(f"{self.name} lacks {shard}, which its {INDEX} lists")
            shards.append(path)
        return shards

    def _find(self, filename: str) -> Path | None:
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name.removeprefix("hf://"), filename))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError, OSError) as error:
            # Once config.json has come, the repository exists and only this file is absent.
            absent = isinstance(error, errors.EntryNotFoundError)
            if absent and filename != "config.json":
                return None
            cause = str(error).strip().splitlines()[0]
            raise FileNotFoundError(
                f"{self.name} is not a folder, and fetching its {filename} from the Hugging Face "
                f"hub failed: {cause}"
            ) from error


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
    if len(values) != channels:  # One number for all, or a colour recipe on a greyscale model.
        values = np.full(channels, values.mean())
    return tuple(values.tolist())
