"""This module streams the rows of a user's file, be it JSON Lines, JSON, a table or text."""

import csv
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import ijson

from runtime.errors import UserError
from runtime.settings import open_text

MAX_ROW_CHARACTERS = 16 * 2**20
_HEADER_WITHIN_LINES = 50
_DELIMITERS = ",;\t|"
_DROPPED_FROM_KEYS = str.maketrans("", "", " _-\t\u00a0\ufeff")

# Where it stood, and a mapping with plain keys; text and other bare values are under "".
Row = tuple[str, dict[str, Any]]


def column_key(name: object) -> str:
    """Return one key for `Request tokens`, `request_tokens` and `RequestTokens`."""
    return str(name).translate(_DROPPED_FROM_KEYS).lower()


def read_rows(path: Path, is_header: Callable[[set[str]], bool], columns: str) -> Iterator[Row]:
    """Yield the rows. `is_header` knows a header by its keys, and `columns` describes one."""
    with open_text(path) as file:
        try:
            yield from _rows(path, file, is_header, columns)
        except UnicodeDecodeError as error:
            raise UserError(f"{path} mixes text encodings; save it again as UTF-8.") from error
        except RecursionError as error:
            raise UserError(f"{path} is nested too deeply.") from error


def _rows(
    path: Path, file: IO[str], is_header: Callable[[set[str]], bool], columns: str
) -> Iterator[Row]:
    head = list(islice(_lines(path, file, strict=False), _HEADER_WITHIN_LINES))
    file.seek(0)
    suffix = path.suffix.lower()
    first = next((line.strip() for line in head if line.strip()), "")
    if first.startswith("{") and (suffix != ".txt" or first.endswith("}")):
        whole_lines = first.rstrip(",").endswith("}") or suffix != ".json"
        return _json_lines(path, file) if whole_lines else _json_values(path, file, "")
    if first.startswith("[") and suffix not in (".txt", ".csv", ".tsv"):
        return _json_values(path, file, "item")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_lines(path, file)
    tabular = suffix in (".csv", ".tsv")
    # The widest header wins: a title above it may be one word that also names a column.
    headers = [
        (len(keys), -index, delimiter)
        for index, line in enumerate(head if tabular else head[:1])
        for delimiter in (_DELIMITERS if suffix != ".txt" else "\t")
        if len(line) < 10_000 and is_header(keys := set(_keys(line, delimiter)) - {""})
    ]
    if headers and (tabular or max(headers)[0] > 1):
        widths = {
            delimiter: width for width, index, delimiter in headers if index == max(headers)[1]
        }
        _, above, delimiter = max(headers)
        return _table(path, file, -above, delimiter if len(widths) < len(_DELIMITERS) else None)
    if tabular:
        raise UserError(f"{path} has no header row that names {columns}.")
    numbered = enumerate(_lines(path, file), 1)
    return ((f"line {number}", {"": line.strip()}) for number, line in numbered if line.strip())


def _lines(path: Path, file: IO[str], strict: bool = True) -> Iterator[str]:
    for line in iter(partial(file.readline, MAX_ROW_CHARACTERS if strict else 2**16), ""):
        if len(line) == MAX_ROW_CHARACTERS:
            raise UserError(f"{path} has a line over the limit of 16 Mi characters.")
        yield line


def _keys(line: str, delimiter: str) -> list[str]:
    return [column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {column_key(key): item for key, item in value.items() if item is not None}
    return {"": value}


def _json_lines(path: Path, file: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, file), 1):
        if text := line.strip().lstrip("\ufeff").rstrip(","):
            try:
                yield f"line {number}", _as_row(json.loads(text))
            except ValueError as error:
                problem = getattr(error, "msg", error)
                raise UserError(f"{path}, line {number}: not valid JSON: {problem}.") from error


def _json_values(path: Path, file: IO[str], prefix: str) -> Iterator[Row]:
    chunks = (chunk.encode() for chunk in iter(partial(file.read, 2**16), ""))
    values = ijson.items(ijson.from_iter(chunks), prefix, multiple_values=True, use_float=True)
    number = 0
    try:
        for number, value in enumerate(values, 1):
            yield f"item {number}", _as_row(value)
    except ijson.JSONError as error:
        problem = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{path}, after item {number}: not valid JSON: {problem}.") from error


def _table(path: Path, file: IO[str], above: int, delimiter: str | None) -> Iterator[Row]:
    """Yield a table's rows. With no `delimiter` it has one column, and commas need no quotes."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = islice(_lines(path, file), above, None)
    header = next(lines)
    reader = csv.reader(
        chain([header], lines), delimiter=delimiter or "\x1f", skipinitialspace=True, strict=True
    )
    try:
        keys = [column_key(cell) for cell in next(reader)]
        for cells in reader:
            where = f"line {above + reader.line_num}"
            if any(cell.strip() for cell in cells[len(keys) :]):
                raise UserError(
                    f"{path}, {where}: more cells than the header has; put quotes around text that "
                    f"holds `{delimiter}`."
                )
            row = {
                key: text for key, cell in zip(keys, cells, strict=False) if (text := cell.strip())
            }
            if row and any(column_key(text[:80]) != key for key, text in row.items()):
                yield where, {key: text.replace("\r\n", "\n") for key, text in row.items()}
    except csv.Error as error:
        raise UserError(
            f"{path}, line {above + reader.line_num}: {error}; check its quotes."
        ) from error
