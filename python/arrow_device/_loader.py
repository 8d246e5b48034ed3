"""From Arrow data to a training loop."""

import functools
import re
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from . import _filter, _native, _sources, _stores
from ._count import Count, Start, torch_data, worker_info
from ._output import Output, named_outputs
from ._reading import Reading

if TYPE_CHECKING:
    # At run time a loader is registered as one, so that PyTorch need not be installed.
    from torch.utils.data import IterableDataset  # type: ignore[import-not-found, unused-ignore]

    _Dataset = IterableDataset[dict[str, Any]]
else:
    _Dataset = object


class _Shown:
    """A property that a subclass may replace with an attribute of its own."""

    def __init__(self, get: Callable[[Any], int]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, loader: object, _: object = None) -> Any:
        return self if loader is None else self._get(loader)


class Loader(_Dataset):
    """Batches of named tensors with a fixed number of rows. Each iteration is one epoch.

    Args:
        source: Parquet or Arrow files (a path, a URL, a folder, a glob or a list); a table or a
            list of them; a dataset of pyarrow or Hugging Face, a `ParquetFile` or a Polars
            `LazyFrame`; an Arrow stream, an iterator of batches, or a function that opens either.
        batch_size: the rows in each of this rank's batches but perhaps the last.
        shuffle: shuffle all of a table's rows, or others' within each window.
        seed: makes the shuffle repeatable. It still differs by epoch.
        device: "cpu", "cuda:N", or "cuda" for the current GPU of the thread that makes the loader.
        columns: the columns to yield, or a dict from output names to a column's name or an
            `Output`. By default each column is its own tensor.
        drop_last: drop the last batch if it is short.
        window: how many rows are held and shuffled together, for each of `splits`: 65,536 by
            default, or as many as `memory` allows.
        rank, world_size: yield only this process's share of the rows.
        even: give every rank the same number of batches, as DDP needs.
        splits: cut the rows into this many runs, and not into one for each rank. With the same
            `splits` and `batch_size * world_size`, a step holds the same rows at any world size.
        writable: never share memory with the source, so that batches can be changed in place.
        prefetch: how many batches a background thread makes ahead, or 0 for no thread.
        rows: how many rows a stream has, so that `len` and `even` work.
        convert: applied to each `Tensor`, such as `torch.from_dlpack`.
        filesystem: pyarrow's or fsspec's, in which the paths lie. By default it is the URL's.
        filter: a pyarrow expression. The loader is as if files or a dataset had no other rows.
        missing: "null" gives nulls for a column that some files lack.
        memory: bounds what a rank holds of files or a dataset, as in "1GiB" or in bytes, and
            shuffles as well as that allows.
        bucket_by: a padded or ragged output, whose rows of like length are batched together.

    Made after PyTorch is imported, it is an `IterableDataset` for a `DataLoader` with
    `batch_size=None`, which then yields the same batches with any number of workers.
    """

    # The attributes that `__getstate__` keeps are a stored format, and a new one needs a default.
    _files: list[str] | None = None
    _filesystem: object = None
    _filter: object = None
    _step = 0
    _is_finished = False

    def __init__(
        self,
        source: object,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        device: object = "cpu",
        columns: Sequence[str] | Mapping[str, Output | str] | None = None,
        drop_last: bool = False,
        window: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        even: bool = False,
        splits: int | None = None,
        writable: bool = False,
        prefetch: int = 2,
        rows: int | None = None,
        convert: Callable[[_native.Tensor], Any] | None = None,
        filesystem: object = None,
        filter: object = None,
        missing: Literal["error", "null"] = "error",
        memory: int | str | None = None,
        bucket_by: str | None = None,
    ) -> None:
        if missing not in ("error", "null"):
            raise ValueError(f'`missing` is {missing!r}; give "error" or "null"')
        self._settings = SimpleNamespace(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=None if seed is None else int(seed) % 2**64,
            seed_was_given=seed is not None,
            device=str(device),
            columns=named_outputs(columns),
            drop_last=drop_last,
            window=window,
            rank=rank,
            world_size=world_size,
            even=even,
            splits=splits,
            writable=writable,
            prefetch=prefetch,
            rows=rows,
            missing=missing,
            memory=_bytes(memory) if isinstance(memory, str) else memory,
            bucket_by=bucket_by,
        )
        self._source = list(source) if isinstance(source, list) else source
        self._files, notes = None, list[str]()
        if (paths := _sources.paths_of(source)) is not None:
            self._filesystem, paths = _stores.locate(paths, filesystem)
            # Found once, so that every copy of the loader has the same.
            self._files, notes = _native.find_files(paths, _stores.as_store(self._filesystem))
        elif filesystem is not None:
            raise TypeError("a `filesystem` is for paths; give it to whatever reads this source")
        if filter is not None:
            _filter.check(filter)
            self._filter = filter
        self._convert = convert
        wanted, default_seed = _native.read_settings(self._settings, _random_bits())
        if seed is None:
            self._settings.seed = default_seed
        found = self._build(wanted, Count(Start(self._settings.seed, 0)), was_opened=False)
        notes += self._native.warnings()
        if found.warning and shuffle:
            notes.append(found.warning)
        fewest, most = self._native.extremes() or (0, 0)
        if fewest != most:
            notes.append(
                f"some ranks have {fewest} batches and others {most}, which hangs collective "
                "operations such as DDP's; pass `even=True`"
            )
        for note in notes:
            warnings.warn(note, stacklevel=2)

    def _build(self, wanted: list[str], count: Count, *, was_opened: bool) -> _sources.Source:
        store = _stores.as_store(self._filesystem)
        if self._files is None:
            source = _sources.recognise(self._source, wanted, self._filter)
        else:
            source = _sources.Source("files", self._files)
            if self._filter is not None:
                may_lack = self._settings.missing == "null"
                source.filter = _filter.of_files(
                    self._filter, self._files, store, may_lack=may_lack
                )
        self._native = _native.Loader(
            source.kind, source.data, self._settings, store, source.filter
        )
        promised = self._settings.rows if self._settings.even else None
        self._reading = Reading(self._native, source, count, promised, was_opened)
        if data := torch_data():
            data.IterableDataset.register(Loader)
        return source

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        state = {name: it for name, it in vars(self).items() if name not in ("_native", "_reading")}
        seed, epoch, step, is_finished = self._reading.count.upcoming()
        state["_settings"] = SimpleNamespace(**vars(self._settings) | {"seed": seed})
        state |= {"_epoch": epoch, "_step": step, "_is_finished": is_finished}
        state["_started"] = self._reading.was_opened
        # A process that is being spawned may be a worker, and then shares the count.
        context = sys.modules.get("multiprocessing.context")
        if context and context.get_spawning_popen():
            state["_count"] = self._reading.count
        # A release that knows only format 1 would pass over these, and yield other rows.
        is_later = self._filesystem is not None or self._filter is not None
        is_later |= any(vars(it).get("_form") == "ragged" for it in self._settings.columns.values())
        is_later |= self._settings.memory is not None or self._settings.bucket_by is not None
        if self._settings.memory is not None:
            # The files may have other sizes when it is read, and the order has to stay.
            state["_chosen"] = self._native.write_state(seed, 0, 0)
        return 2 if is_later else 1, state

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        if state[0] not in (1, 2):
            raise ValueError(
                f"this pickle holds a loader of format {state[0]}; upgrade arrow_device to read it"
            )
        vars(self).update(state[1])
        later = {"missing": "error", "memory": None, "bucket_by": None}
        defaults = {"seed_was_given": False, "even": False, "splits": None, "writable": False}
        self._settings = SimpleNamespace(**defaults | later | vars(self._settings))
        start = Start(self._settings.seed, vars(self).pop("_epoch"), self._step, self._is_finished)
        count = vars(self).pop("_count", None) or Count(start)
        wanted, _ = _native.read_settings(self._settings, 0)
        self._build(wanted, count, was_opened=vars(self).pop("_started"))
        if chosen := vars(self).pop("_chosen", None):
            self._native.read_state(chosen)

    @functools.cached_property
    def batch_size(self) -> int:
        """The rows in each full batch."""
        return int(self._settings.batch_size)

    @_Shown
    def epoch(self) -> int:
        """The number of the epoch that the next iteration yields."""
        return self._reading.count.upcoming().resumed().epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's shuffle. Otherwise epochs count up from 0.

        A loaded state that is in this epoch keeps its place.
        """
        self._reading.set_epoch(int(epoch) % 2**64)

    def state_dict(self) -> dict[str, Any]:
        """How far the latest iteration has come, as a dict of JSON's types for a checkpoint.

        It counts the batches that were taken, and not those that were prefetched. It is the same on
        ranks that have taken the same steps, and opens in every later release.
        """
        return self._reading.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from a `state_dict`, or start the next epoch after its end.

        Raises `ValueError` for a state of other data or options. A loader that was given no seed
        adopts the state's.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"`state` is a {type(state).__name__}; give what `state_dict` returned")
        self._reading.load(dict(state))

    def __len__(self) -> int:
        batches = self._native.batches()
        if batches is None:
            raise TypeError("a stream's length is unknown; pass `rows` to state it")
        return batches

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        settings, source = vars(self._settings), type(self._source).__name__
        if self._files is not None:
            more = len(self._files) - 1
            source = repr(self._files[0]) + (f" and {more} more" if more else "")
        shown = ["batch_size", "shuffle", "drop_last", "even", "splits", "writable", "memory"]
        shown += ["seed"] * (settings["seed_was_given"] and bool(settings["shuffle"]))
        parts = [f"{name}={settings[name]}" for name in shown if _is_set(settings[name])]
        if settings["world_size"] > 1:
            parts += [f"rank={settings['rank']}", f"world_size={settings['world_size']}"]
        if settings["device"] != "cpu":
            parts.append(f"device={settings['device']!r}")
        if self._filter is not None:
            parts.append(f"filter={self._filter}")
        if settings["columns"]:
            parts.append(f"columns={list(settings['columns'])}")
        if (batches := self._native.batches()) is not None:
            parts.append(f"{batches} batches")
        return f"Loader({source}, {', '.join(parts)})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._reading.iterate(self._convert)


def _bytes(size: str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", size.upper())
    if found is None:
        raise ValueError(f'`memory` is {size!r}; give a size such as "512MiB" or "2GB", or an int')
    power = " KMGT".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _random_bits() -> int:
    """Workers that each make their own loader have to agree on its seed."""
    info = worker_info()
    return int(info.seed - info.id) % 2**64 if info else secrets.randbits(64)
