"""Warnings that an answer may be worse than the user expects, each with its remedy."""

import logging
from pathlib import Path

from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.network import Origin
from keras_janus.core.plan import Calibration, Level, Plan
from keras_janus.edge.options import RUINOUS_AGREEMENT, agreement_target, least_agreement
from keras_janus.edge.strategy import Strategy
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE
from keras_janus.teaching.heads import Heads
from keras_janus.teaching.learning import NEEDS_KNOWN

logger = logging.getLogger("keras_janus")

_LOW_AGREEMENT = 0.9


def warn_of_setup(folder: Path, calibration: Calibration, strategy: Strategy) -> None:
    rules, usual, levels = strategy.rules, strategy.usual, calibration.levels
    if rules.cost is not None:
        _warn_of_level(usual.plan.level, min(level.cost for level in levels))
    if usual.cascades:
        warn_of_cascade(folder, calibration, strategy)
    elif rules.min_agreement is not None and not all(level.quality.known for level in levels):
        logger.warning(
            "%s is not calibrated, so `min_agreement` uses estimates. "
            "`keras-janus calibrate` measures this model's.",
            folder,
        )


def warn_of_cascade(folder: Path, calibration: Calibration, strategy: Strategy) -> None:
    cascade, rules = strategy.usual.cascades[0], strategy.rules
    tried = {cascade.first.network, *(x.first.network for x in calibration.cascades)}
    small = [x.network for x in calibration.levels if x.network.is_separate]
    if rules.mean_cost and (untried := [str(x) for x in small if x not in tried]):
        logger.warning(
            "No cascade starts with %s until `keras-janus calibrate` has run", untried[0]
        )
    least, target = least_agreement(cascade), agreement_target(rules)
    if least is None:
        logger.warning(
            "%s is not calibrated for this level, so a frame is unsure under a margin of %g, and "
            "no agreement is promised. `keras-janus calibrate` sets the threshold.",
            folder,
            cascade.threshold,
        )
    elif least < target:
        logger.warning(
            "An agreement of %g cannot be reached from this first level: calibration supports at "
            "most %.3f. Raise `%s`, lower `min_agreement`, or calibrate on more images.",
            target,
            least,
            "cost" if rules.mean_cost is None else "mean_cost",
        )


def _warn_of_level(level: Level, cheapest: float) -> None:
    quality = level.quality
    if not quality.known and (level.cost < cheapest or quality.agreement < RUINOUS_AGREEMENT):
        logger.warning(
            "At cost %.2f, this merges more tokens than any of the bundle's levels, and its "
            "answers may be poor. `keras-janus evaluate --cost` measures them, and `add` and "
            "`distill` give better cheap levels.",
            level.cost,
        )


def warn_of_deadline(deadline_ms: float, final: Plan, strategy: Strategy) -> bool:
    """Warns if the deadline, and not the user, chose a poor or unmeasured level. True if so."""
    quality, rules, usual = final.level.quality, strategy.rules, strategy.usual.plan
    chosen = rules.fixes_level or rules.answers_first
    stood_in = final.cost < usual.cost and (rules.answers_first or final.level.network.is_separate)
    if (chosen and not stood_in) or quality.loss == 0:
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


def no_unknown(bundle: BundleFolder, heads: Heads) -> str | None:
    """Why the model cannot say unknown, if it cannot."""
    model = bundle.manifest.model
    if heads.threshold(Level.unmeasured(model)) is not None:
        return None
    remedy = (
        "Teach it more photos" if bundle.can_learn(model) else NEEDS_KNOWN.format(bundle.folder)
    )
    return f"{bundle.folder} cannot say unknown. {remedy}"


def warn_of_lessons(bundle: BundleFolder, heads: Heads, known_share: float) -> None:
    if known_share != DEFAULT_KNOWN_SHARE and (cause := no_unknown(bundle, heads)):
        logger.warning("`known_share` has no effect yet: %s", cause)
    left = [network for network in bundle.manifest.networks if network.role not in heads.by_role]
    if (frozen := bundle.manifest.frozen) in left:
        left.remove(frozen)
        logger.warning(
            "The network %s does not run until it is taught: keras-janus teach %s --unlabelled DIR",
            *(frozen, bundle.folder),
        )
    if heads.by_role and left:
        logger.warning(
            "The network %s cannot %s. Give it labelled photos of the model's classes: "
            "keras-janus teach %s --known PHOTOS%s",
            left[0],
            "use the lessons, so it does not run" if heads.taught else "say unknown",
            bundle.folder,
            ". If version 0.2 made it, `distill` it again" * (left[0].origin is Origin.DISTILLED),
        )
