"""A loader's iterations, in its own process and in a DataLoader's workers."""

import atexit
import json
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from . import _native
from ._count import Count, Start, worker_info
from ._sources import Source, is_stream

_Convert = Callable[[Any], Any] | None

_epochs: "weakref.WeakSet[_native.Epoch]" = weakref.WeakSet()

_READ_AGAIN = "the stream has been read; give a function that opens one for each epoch"
_READ_BY_WORKERS = (
    "the stream has been read by a DataLoader's worker; with `num_workers` above 0 or without, "
    "give a function that opens one for each epoch"
)


@atexit.register
def _stop_epochs() -> None:
    # A thread that enters Python code while the interpreter ends would be killed in mid-call.
    for epoch in list(_epochs):
        epoch.close()
    _native.wait_for_loaders()


class Reading:
    """What a loader knows of its epochs in this process."""

    def __init__(
        self,
        native: _native.Loader,
        source: Source,
        count: Count,
        promised_rows: int | None,
        was_opened: bool,
    ) -> None:
        self._native, self._source, self._promised_rows = native, source, promised_rows
        self._process = os.getpid()
        self.count, self.was_opened = count, was_opened
        # Of the iteration that was advanced last, unless another start has been chosen since.
        self.progress: _native.Progress | None = None
        # A stream that can be read once stays for the next `iter`, if no batch was asked for.
        self.unused: _native.Epoch | None = None

    def set_epoch(self, epoch: int) -> None:
        self.count.set_epoch(epoch)
        self.progress = None

    def state(self) -> dict[str, Any]:
        if (info := worker_info()) is None:
            with self.count.shared() as data:
                if data["by_workers"]:
                    raise RuntimeError(
                        "a DataLoader's workers read this loader, and it cannot see how many "
                        "batches were taken; use torchdata's `StatefulDataLoader` and its "
                        "`state_dict`, or `num_workers=0`"
                    )
        if self.progress is None:
            position = self.count.upcoming()[:3]
        else:
            # One worker's end is not the epoch's.
            position = self.progress.position(rolls_over=info is None)
        state: dict[str, Any] = json.loads(self._native.write_state(*position))
        if self._source.selection is not None:
            state["selection"] = self._source.selection
        if info is not None and self.progress is not None:
            state["worker"] = [info.id, info.num_workers]
        return state

    def load(self, state: dict[str, Any]) -> None:
        start, info = Start(*self._native.read_state(json.dumps(state))), worker_info()
        if len({state.get("selection"), self._source.selection} - {None}) > 1:
            raise ValueError(
                "the state is of other files or rows of the dataset; resume on the data that it "
                'was taken from. If the rows are the same, take its "selection" out'
            )
        if (worker := state.get("worker")) is not None:
            if info is None or list(worker) != [info.id, info.num_workers]:
                raise ValueError(
                    f"the state is that of one worker, {worker} by its id and `num_workers`; load "
                    "it through a `StatefulDataLoader` with the same `num_workers`"
                )
            # Its step is the worker's own, and `iterate` adds the id again.
            start = Start(start.seed, start.epoch, start.step - info.id)
        self.count.load(start)
        self.progress = None

    def iterate(self, convert: _Convert) -> "Epoch":
        if (info := worker_info()) is None:
            return Epoch(self, self._prepare(), convert)
        # PyTorch asks a worker for batches whether or not they are taken, so its epoch starts now.
        start, stride = self.count.take_as_worker(info.id), 1
        is_idle = info.id > 0 and not self._source.is_shared
        if self._source.is_shared:
            start, stride = start._replace(step=start.step + info.id), info.num_workers
        elif is_idle:
            start = start._replace(step=sys.maxsize)
        epoch = Epoch(
            self, self._native.prepare(None, None) if is_idle else self._prepare(), convert
        )
        epoch.start(start, stride)
        return epoch

    def _prepare(self) -> _native.Epoch:
        source = self._source
        if source.kind != "stream":
            return self._native.prepare(None, None)
        if self.unused is not None:
            return self.unused
        is_forked = self._process != os.getpid() and (worker_info() or self.was_opened)
        if source.hangs_after_fork and is_forked:
            raise ValueError(
                f"{source.hangs_after_fork} can hang in a forked process; read it in the parent, "
                "as `num_workers=0` does, or give files or a table"
            )
        if source.is_one_shot and self.was_opened:
            raise ValueError(_READ_BY_WORKERS if worker_info() else _READ_AGAIN)
        self.was_opened = True
        stream, rest = source.data(), None
        if stream is None:
            raise TypeError("the function given as `source` has to return an Arrow stream")
        if source.is_one_shot:
            stream = _watched(stream, self.count)
        if isinstance(stream, Iterator | list | tuple) and not is_stream(stream):
            rest = iter(stream)
            if (stream := next(rest, None)) is None and self._promised_rows:
                raise ValueError(f"the stream is empty where `rows` says {self._promised_rows}")
        prepared = self._native.prepare(stream, rest)
        self.unused = prepared if source.is_one_shot else None
        return prepared


class Epoch:
    """One iteration. It counts from its first batch, since trainers probe with `iter`."""

    def __init__(self, reading: Reading, native: _native.Epoch, convert: _Convert) -> None:
        self._reading, self._native, self._convert = reading, native, convert
        self._ticket = reading.count.ticket()
        self._rolls_over, self._is_closed = True, False
        self._progress: _native.Progress | None = None
        _epochs.add(native)

    def start(self, start: Start, stride: int) -> _native.Progress:
        self._reading.unused = None
        progress = self._native.start(start.seed, start.epoch, start.step, stride)
        self._progress = self._reading.progress = progress
        return progress

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._is_closed:
            raise StopIteration
        progress, convert = self._progress or self._begin(), self._convert
        step = progress.position(rolls_over=False)[2]
        try:
            batch = next(self._native)
            self._reading.progress = progress
            if convert is None:
                return batch
            return {
                name: it if type(it) is _native.Array else convert(it) for name, it in batch.items()
            }
        except BaseException:
            # Ctrl-C can come after a batch has been counted, and a state must not skip that batch.
            progress.rewind(step)
            raise

    def _begin(self) -> _native.Progress:
        count = self._reading.count
        upcoming = count.upcoming()
        try:
            return self.start(count.take(self._ticket, rolls_over=self._rolls_over), 1)
        except BaseException:
            if self._progress is None:
                count.load(upcoming)
            raise

    def close(self) -> None:
        """Stop the background thread without waiting for it."""
        self._is_closed = True
        if self._native is not self._reading.unused:
            self._native.close()

    def state_dict(self) -> dict[str, Any]:
        """For a `StatefulDataLoader`, which gets the position from the loader."""
        return {"has_begun": self._progress is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A `StatefulDataLoader` ends the epoch that it stopped in, even with no batch left."""
        self._rolls_over = not state["has_begun"]


def _watched(stream: Any, count: Count) -> Any:
    """A stream that can be read once, checked against what earlier workers found in it.

    A forked worker has a fresh copy of one in memory. One over a file shares its position with the
    workers before it, and would silently start where they stopped.
    """
    with count.shared() as data:
        earlier = data.get("stream")
    if (earlier is None and not worker_info()) or not hasattr(stream, "__iter__"):
        return stream
    batches = iter(stream)
    try:
        first: Any = next(batches, None)
    except Exception as error:
        if earlier is None:
            raise
        raise ValueError(_READ_BY_WORKERS) from error
    checksum = zlib.crc32(first.serialize()) if hasattr(first, "serialize") else 0
    if earlier is not None and (first is None or earlier not in (checksum, "ended")):
        raise ValueError(_READ_BY_WORKERS)

    def note(value: object) -> None:
        with count.shared() as data:
            data["stream"] = value

    def read() -> Iterator[object]:
        if first is not None:
            note(checksum)
            yield first
            yield from batches
            note("ended")

    return read()
