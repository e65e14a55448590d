"""Finds data files and reads them as records.

**Text.** A byte-order mark decides the encoding. Every line ending is read as a newline, inside cells too. If the
extension is unknown, JSON, Parquet and CoNLL with entity tags are recognized by their contents. A `.txt` file is read
as CoNLL if it has entity tags, and otherwise as a table if `names` or `delimiter` is set. A text of over 4 million
characters is cut into pieces at line ends.

**Tables.** The delimiter and the header are detected from the first 200 lines. If the first row has a number above a
column of numbers, the reader asks for `names`. A column with no name is called `column 1` and so on. Up to ten title
rows and any repeated header are skipped and counted. Excel's `sep=;` line, blank rows, empty columns at the right and a
space after every delimiter are skipped too. `007`, `None` and `NA` stay text. A row labelled `Total` or `Sum` is bad if
it has empty cells or holds a column's sum, and one labelled `Average` or `Mean` if it holds a fractional mean.

**Spreadsheets** are read whole. A cell gives its stored value: a formula's saved result, `0.5` for `50%`, and
`2024-01-31` for a date. Hidden rows are read, and only the first cell of a merged range has its value.

**Numbers** may be written as `4.5`, `4,5`, `1,250.5`, `1.250,5` or `1 250,5`. In CSV and TSV, the column's other
numbers decide what `1.250` or `1,250` means, and if they don't, the row is bad. Elsewhere `1.250` is 1.25 and `1,250`
is an error. So are empty cells, NaN and infinities.

**CoNLL.** Tabs or spaces separate the columns, and a blank line the sentences. `-DOCSTART-` lines, `# ` comments above
a sentence, and CoNLL-U's multiword lines (`1-2`) and empty nodes (`2.1`) are skipped. A token `#` or `#tag` is kept.

**Limits.** A record may have 100 million characters and 64 levels of nesting, and a CoNLL sentence a million tokens. A
JSON array or series of indented objects is held in memory, and may have 2 billion characters. Parquet, Arrow and
spreadsheet rows are measured only once they are decoded.
"""

from trainer.data.readers.data_file import FileFormat
from trainer.data.readers.finding import find_files
from trainer.data.readers.formats import read
from trainer.data.readers.record import Record

__all__ = ["FileFormat", "Record", "find_files", "read"]
