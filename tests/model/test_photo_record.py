from pathlib import Path

import keras

import keras_janus as kj
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.export.bundles import model_hash
from keras_janus.models.copying import in_float32
from keras_janus.models.variants import resized, with_new_head

RECORD = PhotoRecord(frozenset({1, 2**48 - 1}), frozenset({7}))


def test_the_record_follows_the_model_and_changes_neither_its_hash_nor_its_format(tmp_path):
    model = kj.ViT((8, 8, 3), 4, 1, 1, 4, 4, dtype="mixed_float16")
    before = model_hash(model), model.get_config()
    assert model.photo_record is None
    model.photo_record = RECORD
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    copies = (
        loaded,
        kj.prune(model),
        resized(model, 4),
        with_new_head(model, ["a", "b"]),
        in_float32(model),
    )
    assert [copy.photo_record for copy in copies] == [RECORD] * 5
    assert (model_hash(model), model.get_config()) == before


def test_a_stored_record():
    stored = Path(__file__).parents[1] / "data" / "formats" / "photo-record-1.keras"
    assert keras.saving.load_model(stored).photo_record == RECORD
