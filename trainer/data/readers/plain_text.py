"""Reads plain text as one record, or as consecutive pieces when it is very long."""

from trainer.data.readers import limits
from trainer.data.readers.data_file import Bookmark, DataFile, Rows

PIECE_SIZE = 4_000_000
"""A piece ends at the first line end past this many characters. A tokenizer's memory grows with it."""


def read_text(file: DataFile) -> Rows:
    if file.every_row:
        for line, row in enumerate(file.lines(), start=1):
            yield file.record(f"line {line}", {"text": row.removesuffix("\n")})
        return
    with file.open_text() as text:
        line = file.seek_start(text)
        while not (file.stop and line >= file.stop[0]) and (piece := text.read(PIECE_SIZE)):
            if not piece.endswith("\n"):
                piece += text.readline(limits.MAX_RECORD_SIZE + 1 - len(piece))
            # A piece is too much to lose as one bad row, so its faults can't be skipped.
            if len(piece) > limits.MAX_RECORD_SIZE:
                last_line = line + piece.count("\n", 0, -1)
                raise file.error(f"line {last_line}", limits.TOO_LARGE)
            if limits.fault_in_text(piece):
                faults = enumerate(map(limits.fault_in_text, piece.split("\n")), start=line)
                raise next(file.error(f"line {number}", fault) for number, fault in faults if fault)
            yield file.record(f"line {line}", {"text": piece})
            line += piece.count("\n")
            if text.seekable():
                yield Bookmark([line, text.tell()])


def cut_text(file: DataFile, size: int) -> list[list[int]]:
    """A block is one piece, however small the size that is asked for."""
    return file.cuts_between_lines(PIECE_SIZE)
