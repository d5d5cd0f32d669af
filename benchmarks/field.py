"""What a bundle from `create` meets in the field, and what training gains. Nothing is timed."""

import itertools

import av
import numpy as np
from PIL import ImageEnhance

import keras_janus as kj
from benchmarks.own_classes import accuracy, answers, reported, taught_siglip
from benchmarks.workspace import MOBILENET, OWN_SETS, SMALL_COST

JUNK_ADDED, JUNK_TRIED, SCENE_FRAMES, NEW_PRODUCTS = 60, 40, 600, 12
MINUTES = 2


def situations(work):
    junk = work.photos("imagenet-val/calibration")[JUNK_ADDED:][:JUNK_TRIED]
    for name in OWN_SETS:
        spoilt = kj.Bundle(work.fresh("spoilt", copy_of=work.own(name)))
        spoilt.teach(unlabelled=work.made("camera", lambda path: camera_frames(work, path)))
        photos = reported(work, name)
        yield (
            "junk",
            {
                "set": name,
                "SigLIP_refused": refused(answers(taught_siglip(work, name), junk)),
                "cascade_refused": refused(answers(work.own(name), junk)),
                "spoilt_cascade_top1": accuracy(answers(spoilt, photos), photos)["top1"],
            },
        )
    yield "products", new_products(work)
    for video in ("bottle", "car"):
        yield "stillness", stillness(work, video)


def refused(results):
    return np.mean([result.unknown for result in results])


def camera_frames(work, folder):
    """A fixed camera's empty scene under changing light, and some junk."""
    folder.mkdir()
    with av.open(work.data / "videos/car.mp4") as video:
        frames = [x.to_image() for x in itertools.islice(video.decode(video=0), 10)]
    for number in range(SCENE_FRAMES):
        light = ImageEnhance.Brightness(frames[number % len(frames)])
        light.enhance(0.8 + 0.4 * number / SCENE_FRAMES).save(folder / f"scene-{number:03}.jpg")
    for photo in work.photos("imagenet-val/calibration")[:JUNK_ADDED]:
        (folder / photo.name).write_bytes(photo.read_bytes())


def new_products(work):
    """The groceries' cascade without the lessons of some products, and then with them."""
    whole, photos = kj.Bundle(work.own("groceries")), reported(work, "groceries")
    new = np.random.default_rng(work.seed).permutation(whole.info()["classes"])[:NEW_PRODUCTS]
    fewer = kj.Bundle(work.fresh("fewer", copy_of=whole))
    fewer.forget(*new.tolist())
    old = [photo for photo in photos if photo.parent.name not in new]
    unknown = [photo for photo in photos if photo.parent.name in new]
    before, after = (accuracy(answers(bundle, old), old) for bundle in (fewer, whole))
    return {
        "photos_of_unknown_products": len(unknown),
        "refused": refused(answers(fewer, unknown)),
        "known_kept": before["known_kept"],
        "known_top1": before["top1"],
        "once_all_are_taught_top1": after["top1"],
    }


def stillness(work, video):
    """`skip_unchanged` against computing every frame, and against as many at even steps."""
    path = work.data / f"videos/{video}.mp4"
    with kj.Client(work.vit_b(), cost=SMALL_COST) as client:
        every = np.array([result.index for result in client.stream(path)])
        skipping = list(client.stream(path, skip_unchanged=True))
    computed, places = sum(not x.reused for x in skipping), np.arange(len(every))
    picks = np.arange(computed) * len(every) // computed
    spaced = every[picks[np.searchsorted(picks, places, "right") - 1]]
    return {
        "video": video,
        "frames": len(every),
        "computed": computed / len(every),
        "agreement": np.mean([x.index for x in skipping] == every),
        "even_steps_agreement": np.mean(spaced == every),
    }


def training(work):
    """Each is judged on the photos that `create` is judged on."""
    for name in OWN_SETS:
        labelled = work.photos(work.split(name) / "labelled")
        row = {"set": name, "trained": "MobileNetV3, in Keras", "photos": len(labelled)}
        yield "training", row | {"top1": tuned_mobilenet(labelled, reported(work, name))}
    train, photos = work.data / OWN_SETS["coffee"][0], reported(work, "coffee")
    model = kj.finetune(None, train, minutes=MINUTES)
    bundle = kj.Bundle(kj.export_bundle(model, work.fresh("tuned")))
    bundle.distill(train, student=MOBILENET, minutes=MINUTES)
    for how, cost in (("finetune", 1), ("then distill --student", SMALL_COST)):
        row = {"set": "coffee", "trained": how, "photos": len(work.photos(train))}
        yield (
            "training",
            row | {"top1": accuracy(answers(bundle, photos, cost=cost), photos)["top1"]},
        )


def tuned_mobilenet(train, test):
    """Top-1 after training a new head, and then all but the batch norms.

    The best of three checks on `test` counts, which favours this peer.
    """
    import keras

    from keras_janus.models.loading import load_network

    keras.utils.set_random_seed(0)
    network, layers = load_network(MOBILENET), keras.layers
    names, classes = np.unique([x.parent.name for x in train], return_inverse=True)
    truths, prepare = np.searchsorted(names, [x.parent.name for x in test]), network.preprocessing
    known, new = (prepare.normalize(np.stack([*map(prepare.pixels, x)])) for x in (train, test))
    body, loss = network.backbone, keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    head = keras.Sequential([layers.Dropout(0.2), layers.Dense(len(names))])
    head.compile(keras.optimizers.Adam(3e-3), loss)
    head.fit(body.predict(known, verbose=0), classes, 32, epochs=60, verbose=0)

    for layer in body.layers:
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    model = keras.Sequential([layers.RandomFlip("horizontal"), body, head])
    model.compile(keras.optimizers.Adam(5e-5), loss, metrics=["accuracy"])
    epochs = int(np.clip(2000 // len(known), 3, 9))
    checks = {"validation_data": (new, truths), "validation_freq": epochs // 3}
    history = model.fit(known, classes, 16, epochs=epochs, verbose=0, **checks).history
    return max(history["val_accuracy"])
