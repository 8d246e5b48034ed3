"""From Arrow data to a training loop."""

import atexit
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self

from . import _native

if TYPE_CHECKING:
    # At run time a loader is registered as one, so that PyTorch need not be installed.
    from torch.utils.data import IterableDataset  # type: ignore[import-not-found, unused-ignore]

    _Dataset = IterableDataset[dict[str, Any]]
else:
    _Dataset = object

_Shape = int | Iterable[int | None] | None


@dataclass(frozen=True, init=False)
class Output:
    """One named tensor of a loader's batches. Make it with `column`, `padded` or `matrix`."""

    # The attributes are a stored format, and a new one needs a default.
    _source: str | tuple[str, ...] | None = None
    _dtype: object = None
    _fill: float | None = None
    _padding: tuple[int | tuple[int | None, ...] | None, str, object] | None = None
    _max_length: int | None = None
    _multiple_of: int | None = None
    _mask: str | bool = True
    _stored: object = None
    _shape: tuple[int | None, ...] | None = None

    def __init__(self) -> None:
        raise TypeError("make an Output with Output.column, Output.padded or Output.matrix")

    @classmethod
    def _new(cls, **attributes: object) -> Self:
        output = object.__new__(cls)
        vars(output).update(attributes)
        return output

    @classmethod
    def column(
        cls,
        name: str | None = None,
        *,
        dtype: object = None,
        fill: float | None = None,
        shape: _Shape = None,
        stored: object = None,
    ) -> Self:
        """A column as `to_tensor` gives it, by default the one with the output's name."""
        return cls._new(
            _source=_name(name), _dtype=dtype, _fill=fill, _shape=_lengths(shape), _stored=stored
        )

    @classmethod
    def padded(
        cls,
        name: str | None = None,
        *,
        length: _Shape = None,
        max_length: int | None = None,
        multiple_of: int | None = None,
        mask: str | bool = True,
        fill: float = 0,
        dtype: object = None,
        shape: _Shape = None,
        stored: object = None,
        side: Literal["left", "right"] = "right",
        truncate: Literal["left", "right"] | bool | None = None,
    ) -> Self:
        """A ragged column as `pad` gives it.

        `mask` is the mask's name, or False to leave it out. By default it is the output's name,
        and `_mask`.
        """
        padding = (tuple(length) if isinstance(length, Iterable) else length, side, truncate)
        return cls._new(
            _source=_name(name),
            _dtype=dtype,
            _fill=fill,
            _shape=_lengths(shape),
            _stored=stored,
            _padding=padding,
            _max_length=max_length,
            _multiple_of=multiple_of,
            _mask=mask,
        )

    @classmethod
    def matrix(
        cls, names: Iterable[str], *, dtype: object = None, fill: float | None = None
    ) -> Self:
        """Several columns as `to_matrix` gives them."""
        if isinstance(names, str):
            raise TypeError("`names` has to be a list of names, not one string")
        return cls._new(_source=tuple(names), _dtype=dtype, _fill=fill)


def _lengths(shape: _Shape) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    return tuple(shape) if isinstance(shape, Iterable) else (shape,)


def _name(name: object) -> str | None:
    if name is None or isinstance(name, str):
        return name
    raise TypeError(f"a column's name has to be a string, not {name!r}; for several, use `matrix`")


_epochs: "weakref.WeakSet[_native.Epoch]" = weakref.WeakSet()


@atexit.register
def _stop_epochs() -> None:
    # A thread that enters Python code while the interpreter ends would be killed in mid-call.
    for epoch in list(_epochs):
        with suppress(RuntimeError):  # another thread is inside it
            epoch.close()
    _native.wait_for_loaders()


def _outputs(columns: Sequence[str] | Mapping[str, Output | str] | None) -> dict[str, Output]:
    if columns is None:
        return {}
    if isinstance(columns, str) or not len(columns):
        raise TypeError("`columns` has to be a list of names or a dict, with at least one entry")
    if not isinstance(columns, Mapping):
        if not all(isinstance(name, str) for name in columns):
            raise TypeError("`columns` has to hold names; to give an Output, make it a dict")
        return {name: Output.column() for name in columns}
    for name, output in columns.items():
        if not isinstance(output, Output | str):
            raise TypeError(f"columns[{name!r}] has to be a column's name or an Output")
    return {name: Output.column(it) if isinstance(it, str) else it for name, it in columns.items()}


def _is_in_memory(source: object) -> bool:
    # Record batches, and the tables of pyarrow, Polars and pandas.
    marks = ("__arrow_c_array__", "__arrow_c_device_array__", "num_rows", "height", "iloc")
    return any(hasattr(type(source), mark) for mark in marks)


def _is_stream(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "__arrow_c_device_stream__")


def _torch_data() -> Any:
    return sys.modules.get("torch.utils.data")


class Loader(_Dataset):
    """Batches of named tensors with a fixed number of rows. Each iteration is one epoch.

    Args:
        source: a table, any Arrow stream, an iterator of pyarrow's record batches, or a function
            that opens either for each epoch.
        batch_size: the rows in each batch but perhaps the last.
        shuffle: shuffle all of a table's rows, or a stream's within each window.
        seed: makes the shuffle repeatable. It still differs by epoch.
        device: "cpu" or "cuda:N".
        columns: the columns to yield, or a dict from output names to a column's name or an
            `Output`. By default each column is its own tensor.
        drop_last: drop the last batch if it is short.
        window: how many of a stream's rows are held and shuffled together.
        rank, world_size: yield only this worker's share of the rows.
        prefetch: how many batches a background thread makes ahead, or 0 for no thread.
        rows: how many rows a stream has, so that `len` works.
        convert: applied to each tensor, such as `torch.from_dlpack`.

    Made after PyTorch is imported, it is an `IterableDataset` for a `DataLoader` with
    `batch_size=None`, whose workers share the rows among them.
    """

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
        window: int = 65_536,
        rank: int = 0,
        world_size: int = 1,
        prefetch: int = 2,
        rows: int | None = None,
        convert: Callable[[_native.Tensor], Any] | None = None,
    ) -> None:
        if seed is None:
            seed = secrets.randbits(64) if world_size == 1 else 0
        self._settings = SimpleNamespace(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=int(seed) % 2**64,
            device=str(device),
            columns=_outputs(columns),
            drop_last=drop_last,
            window=window,
            rank=rank,
            world_size=world_size,
            prefetch=prefetch,
            rows=rows,
        )
        self._opens = not _is_stream(source) and callable(source)
        known = self._opens or _is_in_memory(source) or _is_stream(source)
        if not (known or isinstance(source, Iterator)):
            raise TypeError(
                f"`source` is a {type(source).__name__}; give a table, an Arrow stream such as a "
                "pyarrow.RecordBatchReader, or a function that returns one"
            )
        self._source = source
        self._convert = convert
        self._epoch = 0
        self._epoch_was_set = False
        self._started = False
        self._build()

    def _build(self) -> None:
        table = self._source if _is_in_memory(self._source) else None
        self._native = _native.Loader(table, self._settings)
        if data := _torch_data():
            data.IterableDataset.register(Loader)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        # The attributes are a stored format. A change to them needs a new version and a migration.
        return 1, {name: value for name, value in vars(self).items() if name != "_native"}

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        if state[0] != 1:
            raise ValueError(
                f"this pickle holds a loader of format {state[0]}; upgrade arrow_device to read it"
            )
        vars(self).update(state[1])
        self._build()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's shuffle. Otherwise epochs count up from 0."""
        self._epoch, self._epoch_was_set = epoch % 2**64, True

    def __len__(self) -> int:
        batches = self._native.batches()
        if batches is None:
            raise TypeError("a stream's length is unknown; pass `rows` to state it")
        return batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        number, worker = self._epoch, (0, 1)
        if (data := _torch_data()) and (info := data.get_worker_info()):
            worker = (info.id, info.num_workers)
            if not self._epoch_was_set and self._settings.world_size == 1:
                # A worker has a fresh copy of the count. Its seed tells the epochs apart.
                number = (number + info.seed - info.id) % 2**64
        stream, rest = self._open(), None
        if isinstance(stream, Iterator) and not _is_stream(stream):
            stream, rest = next(stream, None), stream
            if stream is None:
                return iter(())
        epoch = self._native.epoch(stream, rest, number, worker)
        _epochs.add(epoch)
        self._epoch = (self._epoch + 1) % 2**64
        if (convert := self._convert) is None:
            return epoch
        return ({name: convert(tensor) for name, tensor in batch.items()} for batch in epoch)

    def _open(self) -> object:
        source: Any = self._source
        if _is_in_memory(source):
            return None
        if self._opens:
            stream = source()
            if stream is None:
                raise TypeError("the function given as `source` has to return an Arrow stream")
            return stream
        if self._started and (hasattr(source, "__next__") or hasattr(source, "read_next_batch")):
            raise ValueError(
                "the stream has been read; give a function that opens one for each epoch"
            )
        self._started = True
        return source
