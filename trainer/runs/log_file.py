"""A file that a run appends to."""

from etils import epath

from trainer.system import files


class LogFile:
    """A bucket can't append, so there the additions wait for `flush`."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._unwritten = bytearray()

    def append(self, contents: bytes) -> None:
        self._unwritten += contents
        if not files.is_remote(self._path):
            self.flush()

    def flush(self) -> None:
        contents, self._unwritten = bytes(self._unwritten), bytearray()
        if contents:
            files.append(self._path, contents)
