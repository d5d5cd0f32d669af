"""One photo of a data set, and the names of splits."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from keras_janus.datasets.tables import vocabulary, words

# "other" is in none of a set's splits, and is never used.
Split = Literal["train", "val", "test", "other"]

_SPLITS: dict[Split, frozenset[str]] = {
    "train": vocabulary("train training trainset traindata trainval trn"),
    "val": vocabulary("val valid validation validate validating valset validset dev eval"),
    "test": vocabulary("test tests testing testset testdata tst holdout evaluation"),
    "other": vocabulary("pred predict prediction predictions inference unlabeled unlabelled"),
}
_FILLER = re.compile(r"\d+|sets?|data|dataset|split|images?|imgs?|photos|files|dir|folder")


@dataclass(frozen=True)
class Entry:
    """An image that has not been read yet.

    `name` is as the list has it, or the path within the folder. `line` is None in a folder, and
    `split` in a set that has no splits.
    """

    path: Path
    name: str
    label: str | None = None
    line: int | None = None
    split: Split | None = None


@functools.lru_cache(maxsize=4096)
def split_named(name: str, *, loosely: bool = False) -> Split | None:
    """The split that `Train` or `test_set` names. Loosely, `seg_train` and `test tube` name one."""
    found = {word for word in words(name) if not _FILLER.fullmatch(word)}
    splits = [split for split, names in _SPLITS.items() if found & names]
    return splits[0] if len(splits) == 1 and (loosely or len(found) == 1) else None
