"""Which photos a bundle's networks were trained on."""

from collections.abc import Iterable

import msgspec

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import read_lessons
from keras_janus.bundle.manifest import BundleError, StoredFile
from keras_janus.bundle.writing import Writer
from keras_janus.core.network import Network
from keras_janus.core.photo_record import PhotoRecord

VERSION = 1


def read_photos(bundle: BundleFolder, networks: Iterable[Network]) -> PhotoRecord | None:
    """The joint record of `networks` and of the lessons, if any has one."""
    taught = frozenset(x.photo for x in read_lessons(bundle).lessons if x.photo is not None)
    joint = PhotoRecord(taught) if taught else None
    for network in {network.photos_role: network for network in networks}.values():
        if record := read_record(bundle, network):
            joint = record.after(joint)
    return joint


def read_record(bundle: BundleFolder, network: Network) -> PhotoRecord | None:
    if not bundle.has(network.photos_role):
        return None
    data = msgspec.json.decode((path := bundle.file(network.photos_role)).read_bytes())
    if data["version"] > VERSION:
        raise BundleError(f"{path} has version {data['version']}. Upgrade keras_janus.")
    return msgspec.convert(data, PhotoRecord)


def store_photos(
    writer: Writer, network: Network, record: PhotoRecord | None
) -> dict[str, StoredFile]:
    if record is None:
        return {}
    data = {"version": VERSION, **msgspec.to_builtins(record, order="deterministic")}
    return writer.store_bytes(network.photos_role, ".json", msgspec.json.encode(data))
