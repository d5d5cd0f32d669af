"""Noticing that `teach` or `update` has changed a bundle, for the price of one `stat` a frame."""

from keras_janus.bundle.folder import MANIFEST, BundleFolder


class Revisions:
    def __init__(self, bundle: BundleFolder) -> None:
        self.folder, self._seen = bundle.folder.absolute(), tuple[int, ...]()

    def after(self, revision: int) -> BundleFolder | None:
        """The bundle, if it has another revision. Each manifest is looked at only once."""
        try:
            status = (self.folder / MANIFEST).stat()
        except OSError:  # The folder may be removed under a client, which needs it no more.
            return None
        seen, self._seen = self._seen, (status.st_ino, status.st_mtime_ns, status.st_size)
        if seen == self._seen:
            return None
        bundle = BundleFolder.open(self.folder)
        return bundle if bundle.revision not in (0, revision) else None
