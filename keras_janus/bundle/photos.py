"""Which photos a bundle's networks were trained on."""

from collections.abc import Iterable

import msgspec

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import BundleError, StoredFile
from keras_janus.bundle.writing import Writer
from keras_janus.core.network import Network
from keras_janus.core.photo_record import PhotoRecord

VERSION = 1


def read_photos(bundle: BundleFolder, networks: Iterable[Network]) -> PhotoRecord | None:
    """The joint record of `networks`, if any has one."""
    joint = None
    for role in filter(bundle.has, dict.fromkeys(network.photos_role for network in networks)):
        data = msgspec.json.decode(bundle.file(role).read_bytes())
        if data["version"] > VERSION:
            raise BundleError(
                f"{bundle.file(role)} has version {data['version']}. Upgrade keras_janus."
            )
        joint = msgspec.convert(data, PhotoRecord).after(joint)
    return joint


def store_photos(
    writer: Writer, network: Network, record: PhotoRecord | None
) -> dict[str, StoredFile]:
    if record is None:
        return {}
    data = {"version": VERSION, **msgspec.to_builtins(record, order="deterministic")}
    return writer.store_bytes(network.photos_role, ".json", msgspec.json.encode(data))
