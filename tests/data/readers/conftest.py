import pytest

from trainer.data.readers import FileFormat, read


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Writes text or bytes to a file of the given name, with its line ends as they are."""
    folder = tmp_path_factory.mktemp("files")

    def write(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write


@pytest.fixture(scope="session")
def rows(save):
    """The values read from a file with the given name and content."""

    def read_back(name, content, on_bad_row=None, **format):
        return [record.values for record in read(save(name, content), FileFormat(**format), on_bad_row)]

    return read_back
