"""What a loader can read. Other libraries are recognised, and never imported."""

import os
import re
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from . import _native
from ._filter import Filter, for_each

# How many rows another library is asked for at a time.
_BATCH_ROWS = 2048

# A ParquetFile is not meant for several threads. A fork waits for the lock, or the child would find
# it held by a thread that it lacks.
_file_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_file_lock.acquire,
        after_in_parent=_file_lock.release,
        after_in_child=_file_lock.release,
    )


class MissingFileError(FileNotFoundError, ValueError):
    """A path has no data. It is a `ValueError` like every other failure of a source."""


@dataclass
class Fragments:
    """Parts with known row counts, for the native loader."""

    schema: object
    # The name and the number of rows of each.
    counts: list[tuple[str, int]]
    # Given a fragment, a first row, an end and the columns, it yields those rows.
    read: Callable[[int, int, int, list[str]], Iterable[object]]


@dataclass
class Source:
    """A source as the native loader takes it."""

    kind: Literal["table", "tables", "files", "fragments", "stream"]
    # For a stream, the function that opens it.
    data: Any
    # Whether DataLoader workers can each read a part of it.
    is_shared: bool = True
    is_one_shot: bool = False
    # The library behind it, if that hangs in a forked process.
    hangs_after_fork: str | None = None
    filter: Filter | None = None
    # What tells its rows from others that the native loader would take for the same.
    selection: str | None = None
    # For a loader that shuffles.
    warning: str | None = None


def is_stream(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_device_stream__")


def _is_a(source: object, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def paths_of(source: object) -> list[str] | None:
    """None if `source` is no path and no list of them."""
    paths: Any = source if isinstance(source, list | tuple) else [source]
    if not any(isinstance(path, str | os.PathLike) for path in paths):
        return None
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError("a list given as `source` has to hold only paths, or only Arrow data")
    return [os.fsdecode(path) for path in paths]


def recognise(source: Any, wanted: list[str], expression: Any) -> Source:
    """Anything but paths. `wanted` are the columns that are read, or empty for all of them."""
    if _is_a(source, "pyarrow.parquet", "ParquetDataset"):
        if (own := source._filter_expression) is not None:
            expression = own if expression is None else own & expression
        source = source._dataset
    if _is_a(source, "pyarrow.dataset", "Dataset"):
        found = _dataset(source, wanted, expression)
    else:
        found = _recognise(source, wanted)
    if expression is None or found.filter is not None:
        return found
    if found.kind != "fragments":
        raise ValueError(
            "a `filter` serves files and datasets that have none of their own; filter a table or a "
            "stream before you give it, and for a dataset that has one, pass both as one `filter`"
        )
    return replace(found, filter=Filter(expression, found.data.schema))


def _recognise(source: Any, wanted: list[str]) -> Source:
    if _is_a(source, "datasets", "Dataset"):
        return Source("fragments", _hugging_face(source), selection=_rows_in_view(source))
    if _is_a(source, "datasets", "IterableDataset"):
        return _stream(lambda: source.with_format("arrow").iter(_BATCH_ROWS // 2))
    if _is_a(source, "datasets", "DatasetDict") or _is_a(source, "datasets", "IterableDatasetDict"):
        raise TypeError(f"`source` has several splits; give one of {list(source)}")
    if _is_a(source, "pyarrow.dataset", "Scanner"):
        return _stream(source.to_reader)
    if _is_a(source, "pyarrow.parquet", "ParquetFile"):
        # Forked workers would share its position in a Python file.
        return Source("fragments", _parquet_file(source), is_shared=False)
    if _is_a(source, "polars", "LazyFrame"):
        _native.check_version(source)
        query = source.select(_native.outermost(source.collect_schema().names(), wanted))
        return _stream(lambda: iter(query.collect_batches()), hangs_after_fork="Polars")
    # Record batches, and the tables of pyarrow, Polars and pandas.
    marks = ("__arrow_c_array__", "__arrow_c_device_array__", "num_rows", "height", "iloc")
    if any(hasattr(type(source), mark) for mark in marks):
        return Source("table", source)
    if isinstance(source, list | tuple) and not is_stream(source):
        if not source:
            raise ValueError("`source` is an empty list; give at least one file, table or batch")
        return Source("tables", source)
    if callable(source) and not is_stream(source):
        return _stream(source)
    if is_stream(source) or isinstance(source, Iterator):
        return _stream(
            lambda: source,
            is_one_shot=hasattr(source, "__next__") or hasattr(source, "read_next_batch"),
            hangs_after_fork="DuckDB" if _is_a(source, "duckdb", "DuckDBPyRelation") else None,
        )
    _native.check_version(source)
    raise TypeError(
        f"`source` is a {type(source).__name__}; give a path, a table, a dataset, an Arrow stream "
        "such as a pyarrow.RecordBatchReader, or a function that returns a stream"
    )


def _stream(open_stream: Callable[[], object], **traits: Any) -> Source:
    return Source("stream", open_stream, is_shared=False, **traits)


def _rows(batches: Iterable[Any], start: int, end: int, count: int) -> Iterator[object]:
    """The rows from `start` to `end` of a fragment that should have `count`."""
    first = 0
    for batch in batches:
        # Rows past the count are passed on, so that the loader reports them.
        stop = len(batch) if end == count else end - first
        if first + len(batch) > start:
            yield batch[max(start - first, 0) : stop]
        first += len(batch)
        if count > end <= first:
            return


class _SharedRowGroups:
    """pyarrow cannot start inside a row group, so the readers of its parts share one whole copy."""

    @dataclass
    class _Entry:
        lock: "threading.Lock"
        table: Any = None

    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()

    def rows(self, group: int, start: int, end: int, read: Callable[[], Any]) -> Iterator[object]:
        # A forked child would find locks held by threads that it lacks.
        entry = self._entries.setdefault((os.getpid(), group), self._Entry(threading.Lock()))
        with entry.lock:
            entry.table = read() if entry.table is None else entry.table
        yield entry.table[start:end]


def _digest(facts: object) -> str:
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def _dataset(dataset: Any, wanted: list[str], expression: Any) -> Source:
    try:
        files = list(dataset.get_fragments())
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        # It has a filter, so nothing tells how many rows a fragment has.
        columns = _native.outermost(dataset.schema.names, wanted)
        paths = getattr(dataset, "files", [])
        common = os.path.commonpath([path.lstrip("/") for path in paths] or [""])
        return _stream(
            lambda: dataset.scanner(columns=columns).to_reader(),
            selection=_digest([path.lstrip("/")[len(common) :] for path in paths]),
            warning="a dataset that has a filter is read in order, and shuffled only within each "
            "`window`; give the dataset without it, and pass the expression as `filter=`",
        )
    chosen = None if expression is None else Filter(expression, dataset.schema)
    if chosen is not None:
        files = list(dataset.get_fragments(expression))

    def count(file: Any) -> list[tuple[Any, int | None, int]]:
        try:
            if hasattr(file, "row_groups"):
                return [(file, group.id, group.num_rows) for group in file.row_groups]
            return [(file, None, file.count_rows())]
        except Exception as error:
            raise ValueError(f"in {name(file)!r}: the source failed with {error}") from error

    def name(file: Any) -> str:
        return str(getattr(file, "path", "the dataset"))

    parts = [part for parts in for_each(count, files) for part in parts]
    shared = _SharedRowGroups()

    def read(index: int, start: int, end: int, columns: list[str]) -> Iterator[object]:
        file, group, rows = parts[index]
        fragment = file if group is None else file.subset(row_group_ids=[group])
        if group is not None and end - start < rows:
            return shared.rows(
                index, start, end, lambda: fragment.to_table(dataset.schema, columns)
            )
        batches = fragment.to_batches(
            dataset.schema, columns=columns, batch_size=_BATCH_ROWS, batch_readahead=1
        )
        return _rows(batches, start, end, rows)

    counts = [(name(file), rows) for file, _, rows in parts]
    source = Source("fragments", Fragments(dataset.schema, counts, read), filter=chosen)
    if chosen is not None:
        # A fragment that is a part of its file numbers its row groups otherwise than the loader.
        whole = [it for it in files if len(getattr(it, "row_groups", ())) > 0]
        chosen.use_statistics(
            [it for it in whole if it.num_row_groups == it.metadata.num_row_groups]
        )
        source.selection = _digest([str(file.partition_expression) for file in files])
    return source


def _parquet_file(file: Any) -> Fragments:
    groups = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    shared = _SharedRowGroups()

    def batches(index: int, columns: list[str]) -> Iterator[object]:
        reader = file.iter_batches(_BATCH_ROWS, row_groups=[index], columns=columns)
        while True:
            with _file_lock:
                batch = next(reader, None)
            if batch is None:
                return
            yield batch

    def read(index: int, start: int, end: int, columns: list[str]) -> Iterator[object]:
        def whole() -> object:
            with _file_lock:
                return file.read_row_group(index, columns)

        if end - start < groups[index]:
            return shared.rows(index, start, end, whole)
        return batches(index, columns)

    return Fragments(file.schema_arrow, [("the ParquetFile", rows) for rows in groups], read)


def _rows_in_view(dataset: Any) -> str:
    """Where a Hugging Face dataset starts, since selecting adjacent rows only slices its data."""
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])
    first = blocks[0][0]
    slices = [list(it[1]) for it in getattr(first, "replays", []) if it[0] == "slice"]
    chunks = first.table.column(0).chunks if first.num_columns else []
    shard = re.findall(r"-\d+-of-\d+", os.path.basename(getattr(first, "path", "")))
    return _digest(
        [shard, sum(it[0] for it in slices) if slices else chunks[0].offset if chunks else 0]
    )


def _hugging_face(dataset: Any) -> Fragments:
    if dataset.format["type"] == "custom":
        raise TypeError(
            "`source` has a transform, which a loader would not apply; drop it with "
            "`with_format(None)`, and then apply it with `map` if it is needed"
        )
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    rows, size = len(dataset), _BATCH_ROWS // 2
    views: dict[tuple[str, ...], Any] = {}

    def read(index: int, start: int, end: int, columns: list[str]) -> list[object]:
        if (key := tuple(columns)) not in views:
            views[key] = dataset.select_columns(columns).with_format("arrow")
        # A selection comes as one chunk for each row.
        return [views[key][index * size + start : index * size + end].combine_chunks()]

    # Two selections of equal size get other names, so that one's state is refused by the other.
    checksum = 0
    if (indices := getattr(dataset, "_indices", None)) is not None:
        checksum = zlib.crc32(indices.column(0).to_numpy().tobytes())
    name = f"the Dataset's selection {checksum:08x}" if checksum else "the Dataset"
    counts = [(name, min(size, rows - start)) for start in range(0, rows, size)]
    return Fragments(dataset.with_format("arrow", columns=shown)[:0].schema, counts, read)
