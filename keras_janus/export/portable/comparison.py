"""Running a portable file beside Keras, as a CPU would and as a GPU would in float16."""

import logging
from collections.abc import Callable

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_janus.core.plan import Cut
from keras_janus.core.schedule import Schedule
from keras_janus.core.task import TASKS, OutputKind
from keras_janus.export import checks
from keras_janus.export.portable import float16
from keras_janus.export.portable.network import INPUT, LUMA
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.vit.model import ViT
from keras_janus.vit.splitting import split

logger = logging.getLogger("keras_janus")

Runner = Callable[[np.ndarray], checks.Outputs]
# How near 0 or 1 a score still tells its logit, if it is far from 0 or computed in float16.
_RESOLUTION = 1e-4


def runner(content: bytes, **options: object) -> Runner:
    """A function from one image's RGB pixels to the file's outputs, on LiteRT."""
    run = Interpreter(model_content=content, **options).get_signature_runner()
    return lambda pixels: run(**{INPUT: pixels[None].astype(np.float32)})


def half_runner(content: bytes, **options: object) -> Runner:
    """As `runner`, in emulated float16 arithmetic."""
    # XNNPACK would remove a cast to float16 and back.
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return runner(float16.emulated(content), experimental_op_resolver_type=plain, **options)


def compare(
    content: bytes,
    model: ViT,
    plan: Cut,
    quantize: str | None,
    write: Callable[[Cut, str | None], bytes],
) -> None:
    """Raises if the file disagrees with Keras, and warns if it does so only in float16.

    `write` gives the file of another plan or other weights.
    """
    shape, plain = (
        (*model.preprocessing.size, 3),
        Cut(plan.point, Schedule([0] * model.num_layers)),
    )

    def on_cpu() -> None:
        checks.verify(*_sides(write(plain, quantize), model, plain), shape, quantize)
        if 4 * split(model, plan.point)[0].count_params() <= checks.MAX_BYTES:
            checks.verify(*_sides(write(plan, None), model, plan), shape, None)
        else:  # No float32 file can hold these weights.
            checks.verify(*_sides(content, model, plan), shape, quantize, limit=checks.LOOSE_LIMIT)

    def in_half(content: bytes, plan: Cut) -> None:
        checks.verify(
            *_sides(content, model, plan, half=True),
            shape,
            "float16",
            limit=checks.LOOSE_LIMIT if quantize == "int8" else None,
            apart=(lambda: in_half(write(plain, quantize), plain))
            if plan.schedule.prunes
            else None,
        )

    apart = on_cpu if quantize and plan.schedule.prunes else None
    checks.verify(*_sides(content, model, plan), shape, quantize, apart=apart)
    try:
        in_half(content, plan)
    except checks.DisagreementError as found:
        logger.warning(
            "In float16 arithmetic this model's relative error is %.3g. On a GPU, ask for "
            "float32 precision.",
            found.error,
        )


def _sides(
    content: bytes, model: ViT, plan: Cut, half: bool = False
) -> tuple[checks.Run, checks.Run]:
    """The file and Keras, as functions of a probe."""
    run, kind = (half_runner if half else runner)(content), model.output_kind
    edge = split(model, plan.point, schedule=plan.schedule)[0]

    reference = in_keras(edge, model.preprocessing, kind)
    return on_probes(run, kind, half), on_probes(reference, kind, half)


def in_keras(
    model: Callable[..., checks.Outputs], recipe: Preprocessing, kind: OutputKind
) -> Runner:
    """What a portable file of `model`, whose outputs have names, should give."""

    def run(pixels: np.ndarray) -> checks.Outputs:
        seen = pixels if len(recipe.mean) == 3 else pixels @ LUMA[:, None]
        outputs = model(recipe.normalize(seen[None].astype(np.float32)))
        if "logits" not in outputs:
            return outputs
        logits = keras.ops.convert_to_numpy(outputs["logits"])
        return (
            {"embedding": logits} if kind == "embedding" else {"scores": TASKS[kind].scores(logits)}
        )

    return run


def on_probes(side: Runner, kind: OutputKind, half: bool = False) -> checks.Run:
    def run(probe: np.ndarray) -> checks.Outputs | np.ndarray:
        outputs = side(np.rint(127.5 * (probe[0] + 1)))
        return _like_logits(outputs["scores"], kind, half) if "scores" in outputs else outputs

    return run


def _like_logits(values: np.ndarray, kind: str, half: bool) -> np.ndarray:
    """Scores on a scale where an error is near that of the logits."""
    if half:
        return np.log(values.clip(_RESOLUTION) / _RESOLUTION)
    logs = np.log(values.clip(1e-30))
    logits = logs - (logs.mean() if kind == "softmax" else np.log((1 - values).clip(_RESOLUTION)))
    # Near a tie these are all but 0, where a harmless error would be a large share of them.
    return np.append(logits, 1)
