"""A pyarrow expression as a filter: pyarrow prunes and evaluates, and the native loader reads."""

import importlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from . import _native
from ._stores import Store

_T = TypeVar("_T")


def for_each(work: Callable[[Any], _T], files: Sequence[Any]) -> list[_T]:
    """In an object store, the time goes to waiting for each footer."""
    with ThreadPoolExecutor(16) as pool:
        try:
            results = pool.map(work, files)
        except RuntimeError:  # Python starts no such threads once the main one has returned
            results = map(work, files)
        return list(results)


def _arrow(module: str = "") -> Any:
    """Whoever has an expression has pyarrow."""
    return importlib.import_module(f"pyarrow.{module}".rstrip("."))


def check(expression: object) -> None:
    if not type(expression).__module__.startswith("pyarrow."):
        raise TypeError(
            f"`filter` is a {type(expression).__name__}; give a pyarrow expression, such as "
            '`pyarrow.compute.field("day") >= "2026-01-01"`'
        )


class Filter:
    """What the native loader needs to know of an expression over `schema`."""

    def __init__(self, expression: Any, schema: Any) -> None:
        self._expression, self._schema = expression, _arrow().schema(schema)
        _prune(expression, self._schema, [])
        # pyarrow does not say which columns an expression reads, so each that it may read is tried.
        text, fields = str(expression), list(self._schema)
        if "FieldPath(" not in text:
            fields = [field for field in fields if field.name in text]
            for field in fields[:]:
                with suppress(ValueError):
                    _prune(expression, _arrow().schema(it for it in fields if it != field), [])
                    fields.remove(field)
        self.columns = [field.name for field in fields]
        # By a file's name, the only row groups that can have rows that pass.
        self.candidates: dict[str, list[int]] = {}

    def passes(self, batch: _native.Batch) -> object:
        rows = _arrow("dataset").dataset(_arrow().record_batch(batch))
        answers = rows.to_table(columns={"passes": self._expression}, use_threads=False)
        return answers["passes"].combine_chunks()

    def use_statistics(self, files: Sequence[Any]) -> None:
        """Rule out row groups of pyarrow's fragments."""

        def row_groups(file: Any) -> list[int] | None:
            # One that pyarrow cannot read is left to the loader, which may.
            with suppress(AttributeError, OSError, TypeError, ValueError, NotImplementedError):
                return sorted(
                    it.id for it in file.subset(self._expression, self._schema).row_groups
                )
            return None

        # Statistics leave NaN out, so rows with it would be lost.
        types = [self._schema.field(name).type for name in self.columns]
        if not any(it.num_fields or re.search("float|double", str(it)) for it in types):
            counts = Counter(file.path for file in files)
            files = [file for file in files if counts[file.path] == 1]
            found = zip(files, for_each(row_groups, files), strict=True)
            self.candidates |= {file.path: ids for file, ids in found if ids is not None}


def _prune(expression: Any, schema: Any, guarantees: Sequence[Any]) -> list[int]:
    """The numbers of the `guarantees` under which `expression` can be true. It opens nothing."""
    dataset, local = _arrow("dataset"), _arrow("fs").LocalFileSystem()
    parquet = dataset.ParquetFileFormat()
    parts = [parquet.make_fragment(str(index), local, it) for index, it in enumerate(guarantees)]
    kept = dataset.FileSystemDataset(parts, schema, parquet, local).get_fragments(expression)
    return [int(part.path) for part in kept]


def _guarantees(partitions: Any, count: int) -> list[Any]:
    """What each file's folders say of its rows."""
    compute = _arrow("compute")
    guarantees = [compute.scalar(True)] * count
    for name, values in zip(partitions.schema.names, partitions.columns, strict=True):
        field = compute.field(name)
        facts = (field == value if value.is_valid else field.is_null() for value in values)
        guarantees = [known & fact for known, fact in zip(guarantees, facts, strict=True)]
    return guarantees


def _likely(expression: Any, partitions: Any, count: int) -> list[int]:
    """The files that the partitions do not exclude, as far as their types alone tell."""
    schema, guarantees = partitions.schema, _guarantees(partitions, count)
    while True:
        try:
            return _prune(expression, schema, guarantees)
        except (ValueError, TypeError, NotImplementedError) as error:
            unknown = re.match(r"No match for FieldRef\.Name\((.*?)\) in", str(error))
            if unknown is None or unknown[1] in schema.names:
                return list(range(count))
            schema = schema.append(_arrow().field(unknown[1], _arrow().null()))


def of_files(expression: Any, files: list[str], store: Store | None, *, may_lack: bool) -> Filter:
    partitions = _arrow().record_batch(_native.partitions(files))
    likely = [files[index] for index in _likely(expression, partitions, len(files))]
    with suppress(ValueError):
        if not likely:
            return Filter(expression, partitions.schema)
    sample = likely if may_lack and likely else (likely or files)[:1]
    own = _arrow().schema(_native.file_columns(sample, store))
    partitions = partitions.select([it for it in partitions.schema.names if it not in own.names])
    schema = _arrow().schema([*own, *partitions.schema])

    chosen, guarantees = Filter(expression, schema), _guarantees(partitions, len(files))
    kept = _prune(expression, schema, guarantees)
    chosen.candidates = {file: [] for file in set(files) - {files[index] for index in kept}}
    if set(chosen.columns) & set(own.names):
        filesystem = store.for_pyarrow() if store else _arrow("fs").LocalFileSystem()
        make = _arrow("dataset").ParquetFileFormat().make_fragment
        with suppress(UnicodeError):
            chosen.use_statistics([make(files[it], filesystem, guarantees[it]) for it in kept])
    return chosen
