"""Labelling, on features that are drawn from known distributions."""

import numpy as np
import pytest

from keras_janus.teaching.labelling import Fit, Precision, fit_to_all, left_out_weights


def test_the_precision_is_the_inverse_of_the_covariance():
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), 6)
    rows = (random.normal(size=(4, 40))[labels] + random.normal(size=(24, 40))).astype(np.float32)
    residuals = rows - np.array([rows[labels == c].mean(axis=0) for c in labels])
    precision = Precision(rows, labels)
    expected = np.linalg.inv(residuals.T @ residuals / 21 + precision.ridge * np.eye(40))
    np.testing.assert_allclose(rows @ precision, rows @ expected, atol=1e-4)
    assert precision.ridge == pytest.approx(residuals.var() * 24 / 21, rel=0.15)


def test_the_weights_predict_as_a_regression_without_the_row():
    random = np.random.default_rng(0)
    rows, targets = random.normal(size=(12, 30)), random.normal(size=12)
    centred = rows - rows.mean(axis=0)
    spread = np.square(centred).sum()
    inputs = np.column_stack([centred, np.full(12, np.sqrt(spread / 12))])
    expected = []
    for row in range(12):
        x, y = np.delete(inputs, row, axis=0), np.delete(targets, row)
        expected.append(inputs[row] @ np.linalg.solve(x.T @ x + spread / 60 * np.eye(31), x.T @ y))
    np.testing.assert_allclose(left_out_weights(rows) @ targets, expected, atol=1e-6)


@pytest.mark.parametrize("counts", [[100, 100, 100], [240, 40, 20], [400, 400, 400]])
def test_unlabelled_photos_correct_each_other(counts):
    random, classes = np.random.default_rng(0), np.array([1, 2, 5])
    truths = np.concatenate([np.repeat(classes, 4), np.repeat(classes, counts)])
    labelled = np.arange(len(truths)) < 12
    large, small = (
        np.float32(0.17 * random.normal(size=(6, 400))[truths] + noise)
        for noise in random.normal(size=(2, len(truths), 400))
    )
    alone = Fit.of(large[labelled], truths[labelled]).labels(large)
    _, labels = fit_to_all(large, small, np.where(labelled, truths, 0), labelled)
    assert np.mean(alone == truths) < 0.85
    assert np.mean(labels == truths) > 0.93
    assert (labels[labelled] == truths[labelled]).all()
