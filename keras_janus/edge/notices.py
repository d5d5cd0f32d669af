"""Warnings that an answer may be worse than the user expects, each with its remedy."""

import logging
from pathlib import Path

from keras_janus.core.quality import Accuracy
from keras_janus.planning.options import Option
from keras_janus.planning.planner import Strategy

logger = logging.getLogger("keras_janus")

_LOW_AGREEMENT = 0.9


def warn_of_setup(folder: Path, accuracy: Accuracy, strategy: Strategy) -> None:
    margins = strategy.margins
    if margins is None:
        measured = all(level.quality.known for level in accuracy.levels)
        if strategy.rules.min_agreement is not None and not measured:
            logger.warning(
                "%s is not calibrated, so `min_agreement` goes by ViT-B's figures on ImageNet. "
                "`keras-janus calibrate` measures this model's.",
                folder,
            )
        return
    margin = margins.server or margins.edge
    if margin.agreement is None:
        logger.warning(
            "%s is not calibrated for this level, so a frame is unsure under a margin of %g, and "
            "no agreement is promised. `keras-janus calibrate` sets the threshold.",
            folder,
            margin.under,
        )
    elif margin.agreement < margins.target:
        logger.warning(
            "An agreement of %g cannot be reached from this first level: calibration supports at "
            "most %.3f. Raise `cost`, lower `min_agreement`, or calibrate on more images.",
            margins.target,
            margin.agreement,
        )


def warn_of_deadline(deadline_ms: float, final: Option, strategy: Strategy) -> bool:
    """Warns if the deadline, and not the user, chose a poor or unmeasured level. True if so."""
    quality, local = final.level.quality, strategy.table.local.choices
    chosen = strategy.margins and final.level.cost >= local[0].plan.cost
    if strategy.rules.fixes_level or chosen or quality.loss == 0:
        return False
    if quality.known and quality.agreement >= _LOW_AGREEMENT:
        return False
    logger.warning(
        "The deadline of %g ms forced a level at %.0f%% of the work, %s. Allow more time, set "
        "`min_agreement`, add a server, or train a better cheap level with `keras-janus distill`.",
        deadline_ms,
        100 * final.level.cost,
        f"whose agreement with the full model is only {quality.agreement:.0%}"
        if quality.known
        else "whose agreement with the full model has not been measured (`keras-janus calibrate`)",
    )
    return True


def warn_of_other_tables(ours: str | None, theirs: str | None) -> None:
    logger.warning(
        "This bundle and the server have different codec tables (%.12s and %.12s), so the "
        "uncalibrated codec is used. `calibrate --device-out` refreshes a device copy.",
        ours,
        theirs,
    )
