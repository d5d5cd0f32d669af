"""The discriminant, on Gaussian classes whose truth is known."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from keras_janus.core.photo_record import unit
from keras_janus.core.task import SIGMOID, SOFTMAX
from keras_janus.teaching.discriminant import SHARES, Prototypes, covariance, thresholds_of
from keras_janus.teaching.fitting import Examples, _out_of_their_means, basis_of, fit

WIDTH = 48


class World:
    """Photos vary most in a few directions, in which the classes differ no more than in others."""

    def __init__(self, seed, apart=0.9):
        self.random = np.random.default_rng(seed)
        self.means = 6 + apart * self.random.normal(size=(30, WIDTH))
        self.spread = np.where(np.arange(WIDTH) < 4, 4.0, 1.0)

    def photos(self, counts):
        classes = np.repeat(np.arange(len(counts)), counts)
        noise = self.spread * self.random.normal(size=(len(classes), WIDTH))
        return unit(self.means[classes] + noise), classes


def examples_of(rows, classes, own_rows=0, own_classes=0):
    count = max(classes.max() + 1, own_classes)
    return Examples(rows, classes, np.zeros(len(rows), bool), own_rows, own_classes, count)


def fitted(*arguments):
    return fit(examples := examples_of(*arguments), basis_of(examples))


def tried(head, rows):
    logits, distances, _ = zip(*(head.answer(x, None, SOFTMAX) for x in rows), strict=True)
    return np.array(logits), np.array(distances)


def prototypes_of(rows, classes):
    within, ridge = covariance(rows, classes)
    inverse = np.linalg.inv(within).astype(np.float32)
    return Prototypes.of(rows, classes, inverse, ridge), inverse


def test_scores_are_mahalanobis_distances():
    rows, classes = World(0).photos([9, 5, 20])
    rows = rows.astype(np.float32) - rows.mean(axis=0, dtype=np.float32)
    found, inverse = prototypes_of(rows, classes)
    means = [rows[classes == x].mean(axis=0) for x in range(3)]
    squares = cdist(rows, means, "mahalanobis", VI=inverse) ** 2
    np.testing.assert_allclose(np.diff(found.scores(rows)), -np.diff(squares) / 2, atol=0.01)


def test_leaving_a_photo_out_of_its_mean_equals_fitting_without_it():
    rows, classes = World(0).photos([6, 2, 9])
    rows = rows.astype(np.float32) - rows.mean(axis=0, dtype=np.float32)
    found, inverse = prototypes_of(rows, classes)
    leads = _out_of_their_means(found.reaching(4), rows, classes, rows @ inverse, 4).leads
    for place, own in enumerate(classes):
        rest = Prototypes.of(np.delete(rows, place, 0), np.delete(classes, place), inverse, 1)
        scores = rest.reaching(4).scores(rows[place])
        assert leads[place] == pytest.approx(scores[own] - np.delete(scores, own).max(), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_accuracy_confidence_and_the_share_that_is_kept(seed):
    world = World(seed, apart=0.6)
    (rows, classes), (fresh, truths) = world.photos([8] * 20), world.photos([30] * 20)
    head = fitted(rows, classes)
    logits, distances = tried(head, fresh)
    right = np.mean(logits.argmax(axis=1) == truths)
    means = [rows[classes == x].mean(axis=0) for x in range(20)]
    assert right > np.mean(cdist(fresh, means, "cosine").argmin(axis=1) == truths) + 0.1
    assert softmax(logits, axis=1).max(axis=1).mean() == pytest.approx(right, abs=0.12)
    assert np.mean(head.guesses == head.truths) == pytest.approx(right, abs=0.1)
    assert 0.93 < np.mean(distances <= head.threshold(0.95)) < 1
    assert 0.5 < np.mean(distances <= head.threshold(0.5)) < 0.8


def test_photos_of_other_classes_are_refused():
    world = World(0, apart=2)
    head, (fresh, truths) = fitted(*world.photos([12] * 10)), world.photos([20] * 30)
    refused = tried(head, fresh)[1] > head.threshold(0.95)
    assert refused[truths < 10].mean() < 0.07
    assert refused[truths >= 10].mean() > 0.95


def test_a_class_of_few_photos_gets_its_share_beside_large_ones():
    world = World(1)
    head, (fresh, truths) = fitted(*world.photos([60] * 10 + [2] * 10)), world.photos([30] * 20)
    assert 0.42 < np.mean(tried(head, fresh)[0].argmax(axis=1) >= 10) < 0.55
    assert np.mean(tried(head, fresh)[0].argmax(axis=1) == truths) > 0.85


def test_a_class_of_one_photo_keeps_most_of_its_frames():
    world = World(1)
    head, (fresh, truths) = fitted(*world.photos([30] * 3 + [1] * 3)), world.photos([60] * 6)
    assert np.mean(tried(head, fresh[truths >= 3])[1] > head.threshold(0.95)) < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_every_lesson_gets_its_label_however_wrong(seed):
    world = World(seed)
    rows, classes = world.photos([15] * 5)
    twins = unit(rows[:6] + 0.003 * world.random.normal(size=(6, WIDTH)))
    rows, classes = np.concatenate([rows, twins]), np.concatenate([classes, [1, 2, 3, 5, 6, 6]])
    classes[world.random.choice(75, 8)] = 4
    head = fitted(rows, classes)
    logits, distances = tried(head, rows)
    assert logits.argmax(axis=1).tolist() == classes.tolist()
    assert distances.max() <= head.threshold(0.95)


def test_a_slip_contradicts_and_leaves_its_neighbours_most_of_their_frames():
    world = World(2, apart=2)
    rows, classes = world.photos([12] * 4)
    typical = unit(world.photos([3])[0].mean(axis=0, dtype=np.float32))
    head = fitted(np.concatenate([rows, [typical]]), np.append(classes, 3))
    assert np.flatnonzero(head.contradicts).tolist() == [48]
    assert head.guesses[48] == 0
    assert np.mean(tried(head, world.photos([100])[0])[0].argmax(axis=1) == 0) > 0.5


def test_nearly_any_slip_contradicts():
    world = World(2, apart=2)
    rows, classes = world.photos([12] * 4)
    heads = [fitted(np.vstack([rows, x]), np.append(classes, 3)) for x in world.photos([20])[0]]
    assert sum(head.contradicts[-1] for head in heads) >= 18
    assert not any(head.contradicts[:-1].any() for head in heads)


@pytest.mark.parametrize("counts", [[1], [1, 1], [2], [3, 1, 1]])
def test_too_few_photos_give_answers_and_no_limit(counts):
    rows, classes = World(0).photos(counts)
    head = fitted(rows, classes)
    assert tried(head, rows)[0].argmax(axis=1).tolist() == classes.tolist()
    assert not head.known.size


def test_identical_photos_give_finite_answers():
    rows, _ = World(0).photos([1, 1])
    head = fitted(np.repeat(rows, 6, axis=0), np.repeat([0, 1], 6))
    logits, distances = tried(head, rows)
    assert logits.argmax(axis=1).tolist() == [0, 1]
    assert (distances <= head.threshold(0.95)).all()


def test_a_former_basis_changes_nothing():
    rows, classes = World(3).photos([20] * 6)
    former, reused = None, 0
    for count in range(104, 120):
        examples = examples_of(rows[:count], classes[:count])
        basis = basis_of(examples, former)
        former, reused = basis, reused + (basis is former)
        np.testing.assert_equal(
            vars(fit(examples, basis)), vars(fitted(rows[:count], classes[:count]))
        )
    assert reused > 10
    assert basis_of(examples_of(rows, classes[::-1]), former) is not former


@pytest.mark.parametrize("task", [SOFTMAX, SIGMOID])
def test_own_logits_stand_unless_a_lesson_is_nearer(task):
    world, own = World(4, apart=2), np.float32([-1, -4, -9])
    head, (fresh, _) = fitted(*world.photos([20, 20, 20, 8]), 60, 3), world.photos([1] * 4)
    old, new = (head.answer(fresh[x], own, task)[0] for x in (1, 3))
    assert old[:3].tolist() == new[:3].tolist() == own.tolist()
    assert old[3] < -1 < new[3]
    assert task is SOFTMAX or new[3] > 0


def test_a_class_without_photos_keeps_its_frames():
    world, own = World(4, apart=2), np.float32([0, 9, 0])
    rows, classes = world.photos([20, 0, 0, 8])
    head, (fresh, _) = fitted(rows, classes, 20, 3), world.photos([0, 10, 0, 1])
    *theirs, taught = (head.answer(row, own, SOFTMAX) for row in fresh)
    assert {(logits.argmax(), distance) for logits, distance, _ in theirs} == {(1, None)}
    assert taught[0].argmax() == 3


@pytest.mark.parametrize("count", [8, 30, 300])
def test_limits_keep_their_share_of_further_distances(count):
    random = np.random.default_rng(0)
    limits = np.array([thresholds_of(random.exponential(size=count)) for _ in range(300)])
    kept = np.mean(1 - np.exp(-limits), axis=0)
    np.testing.assert_allclose(kept[:46], SHARES[:46], atol=0.03)
