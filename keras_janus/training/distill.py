"""`distill`."""

import logging
import os
import tempfile
import time

import keras

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.checks import positive_number
from keras_janus.datasets.data_set import read_data_set
from keras_janus.export.bundles import export_bundle
from keras_janus.export.networks import keras_model
from keras_janus.training.bundles import distill_bundle
from keras_janus.training.layout import check_cost
from keras_janus.training.trainer import require_tensorflow
from keras_janus.vit.model import ViT
from keras_janus.vit.splitting import as_vit

logger = logging.getLogger("keras_janus")


def distill(
    model: keras.Model, images: str | os.PathLike[str], cost: float = 0.3, *, minutes: float = 45
) -> ViT:
    """Returns a ViT that imitates `model` with at most `cost` of its work. It needs no labels.

    The copy takes smaller images and merges tokens. `model` does not change.
    Called again with the same arguments, a stopped run goes on.

    Args:
        model: A classifier or an embedding model. A Keras model that is not a `ViT` is first
            copied by `ViT.from_keras`.
        images: A folder or a list of images like those that the model will see. Its validation
            split, or those that `finetune` held out, or else a tenth, up to 300, are held out to
            compare the copy with the untrained model at that cost.
        cost: The most work to do, as a share of the unpruned model's.
        minutes: How long to take.

    >>> model = ViT.from_preset("google/vit-base-patch16-224")
    >>> small = distill(model, "photos/", cost=0.3, minutes=45)
    >>> small.labels == model.labels, small.image_shape < model.image_shape
    (True, True)
    """
    started, minutes = time.monotonic(), positive_number("minutes", minutes)
    require_tensorflow("distill")
    vit = as_vit(model)
    cost = check_cost(vit.config, cost)
    data = read_data_set(images, videos=len(vit.image_shape) == 4, label_column="none")
    with tempfile.TemporaryDirectory(prefix="keras-janus-", ignore_cleanup_errors=True) as folder:
        bundle = BundleFolder.open(export_bundle(vit, folder, quantize=None))
        bundle, (verdict,) = distill_bundle(bundle, data, [cost], minutes, started, regardless=True)
        student = keras_model(bundle, verdict.level.network)
    assert isinstance(student, ViT)
    quality = verdict.level.quality
    logger.info(
        "Agreement on %d held-out images: %.3f, against %.3f without training",
        *(quality.images, quality.agreement, verdict.rival.agreement),
    )
    if not verdict.kept:
        logger.warning(
            "The distilled model is no closer to the original than an untrained one at cost %g. "
            "Use `prune`, or distil for more minutes or on more images",
            cost,
        )
    return student
