"""Fitting a discriminant."""

import numpy as np

from keras_janus.teaching.discriminant import SHARES, Discriminant, Examples


def fit(examples: Examples, former: Discriminant | None = None) -> Discriminant:
    rows, classes = examples.rows.astype(np.float32), examples.classes
    means = np.array([rows[classes == x].mean(axis=0) for x in range(examples.num_classes)])
    known = 2 * np.quantile(np.square(rows - means[classes]).sum(axis=1), SHARES)
    return Discriminant(means, known[: len(known) * (len(rows) > 5)], np.zeros(len(means), bool))
