"""A checkpoint's files, from a folder or the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

WEIGHTS = "model.safetensors"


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
            path = self._find(WEIGHTS)
            if path is None:
                raise ValueError(
                    f"{self.name} has no {WEIGHTS}. Pickled weights such as pytorch_model.bin are "
                    "never loaded: convert them to safetensors."
                )
            try:
                with safe_open(path, "numpy") as file:
                    self._homes = dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ValueError(f"{WEIGHTS} of {self.name} is damaged: {error}") from error
        return set(self._homes)

    def take(self, name: str, *shape: int) -> np.ndarray:
        """The tensor as float32. It must exist and have this shape."""
        if name not in self.tensor_names:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        with safe_open(self._homes[name], "numpy") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(
                f"Tensor {name} of {self.name} has shape {tensor.shape}, "
                f"but its config calls for {shape}"
            )
        self._taken.add(name)
        return tensor.astype(np.float32, copy=False)

    def check_all_taken(self) -> None:
        """Raises if a tensor was left, since the model would then compute something else."""
        if unused := sorted(self.tensor_names - self._taken):
            raise ValueError(
                f"{self.name} has {len(unused)} tensors that this architecture does not use: "
                + ", ".join(unused[:5])
            )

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
