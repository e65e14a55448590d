"""Finds data files and reads them as records."""

from trainer.data.readers.file_format import FileFormat
from trainer.data.readers.finding import find_files
from trainer.data.readers.formats import read
from trainer.data.readers.record import Record

__all__ = ["FileFormat", "Record", "find_files", "read"]
