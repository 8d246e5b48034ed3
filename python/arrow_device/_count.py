"""Where a loader's next epoch starts, which its DataLoader workers share with it.

A worker has a copy of the loader, and PyTorch tells it nothing of the others. So when a process is
started, the count moves to an unnamed file. The first worker of an iteration takes the next epoch
from there, and leaves a note for the rest. A process that is no worker goes on with its own copy.
"""

import json
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from . import _native

# Notes are kept for this many iterations, since some workers may lag behind others.
_MOST_NOTES = 64

_lock = threading.RLock()
_counts: "weakref.WeakSet[Count]" = weakref.WeakSet()


def torch_data() -> Any:
    return sys.modules.get("torch.utils.data")


def worker_info() -> Any:
    """PyTorch's description of this process, if it is a DataLoader's worker."""
    return getattr(torch_data(), "get_worker_info", lambda: None)()


class Start(NamedTuple):
    seed: int
    epoch: int
    step: int = 0
    # Whether the epoch has no step left, so that the next is meant unless this one is asked for.
    is_finished: bool = False

    def resumed(self, epoch: int | None = None) -> "Start":
        """Where an iteration starts that is asked for `epoch`, or for no particular one."""
        return Start(self.seed, *_native.resumed(self.epoch, self.step, self.is_finished, epoch))

    def following(self) -> "Start":
        return self._replace(is_finished=True).resumed()


@dataclass
class Ticket:
    """The start that an iterator was made for. It counts only once a batch is asked for."""

    start: Start
    is_taken: bool = False


class Count:
    def __init__(self, start: Start) -> None:
        self._data: dict[str, Any] = {"next": start, "notes": [], "by_workers": False}
        self._file: _File | None = None
        self._owner = os.getpid()
        self._ticket: Ticket | None = None
        # How many processes each thread has started, and which of those this one is.
        self._started: dict[int, int] = {}
        self._birth = (0, 0)
        # Of a worker: its iterations so far, and what it was itself told to do in the next.
        self._iterations = 0
        self._loaded: Start | None = None
        self._epoch: int | None = None
        with _lock:
            _counts.add(self)

    @contextmanager
    def shared(self) -> Iterator[dict[str, Any]]:
        """The common data, to read and to change."""
        with _lock:
            if self._owner != os.getpid() and worker_info() is None:
                self._owner, self._file, self._data["notes"] = os.getpid(), None, []
            if self._file is None:
                yield self._data
                return
            with self._file.locked():
                self._data = self._file.read() or self._data
                yield self._data
                self._file.write(self._data)

    def upcoming(self) -> Start:
        with self.shared() as data:
            return self._own_choice(Start(*data["next"]))

    def _own_choice(self, common: Start) -> Start:
        start = self._loaded or common
        return start if self._epoch is None else start.resumed(self._epoch)

    def load(self, start: Start) -> None:
        if worker_info():
            self._loaded, self._epoch = start, None
            return
        with self.shared() as data:
            data["next"], data["by_workers"], self._ticket = start, False, None

    def set_epoch(self, epoch: int) -> None:
        if worker_info():
            self._epoch = epoch
        else:
            self.load(self.upcoming().resumed(epoch))

    def ticket(self) -> Ticket:
        """For an iteration that is not a worker's."""
        with _lock:
            if (start := self.upcoming()) != (self._ticket and self._ticket.start):
                self._ticket = None
            self._ticket = self._ticket or Ticket(start)
            return self._ticket

    def take(self, ticket: Ticket, *, rolls_over: bool) -> Start:
        with _lock:
            # Iterators that were made together still get an epoch each.
            ticket = self.ticket() if ticket.is_taken else ticket
            ticket.is_taken = True
            start = ticket.start.resumed() if rolls_over else ticket.start
            if ticket is self._ticket:
                self.load(start.following())
            return start

    def take_as_worker(self, worker: int) -> Start:
        # A DataLoader starts its workers one after the other, from one thread.
        thread, number = self._birth
        key, self._iterations = [thread, number - worker, self._iterations], self._iterations + 1
        with self.shared() as data:
            noted = next((start for other, start in data["notes"] if other == key), None)
            common = Start(*(noted or data["next"]))
            start = self._own_choice(common).resumed()
            if noted is None:
                data["notes"] = [*data["notes"][-_MOST_NOTES:], [key, common]]
                data["next"], data["by_workers"] = start.following(), True
        self._loaded = self._epoch = None
        return start

    def before_new_process(self) -> None:
        if torch_data() is None or worker_info():
            return
        with self.shared():
            is_new, self._file = self._file is None, self._file or _File.create()
        if is_new:
            self._file.write(self._data)
        thread = threading.get_ident()
        self._started[thread] = self._started.get(thread, 0) + 1
        self._birth = (thread, self._started[thread])

    def __getstate__(self) -> dict[str, Any]:
        # It is pickled only for a process that is being spawned.
        with _lock:
            self.before_new_process()
            return vars(self) | {"_ticket": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with _lock:
            _counts.add(self)


class _File:
    """One line of JSON in a file without a name. The system frees its lock if a process dies."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> Self:
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("arrow-device-loader"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def read(self) -> Any:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return json.loads(os.read(self._descriptor, 1 << 16).partition(b"\n")[0])

    def write(self, data: object) -> None:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, json.dumps(data).encode() + b"\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._set_lock(True)
        try:
            yield
        finally:
            self._set_lock(False)

    if sys.platform == "win32":

        def _set_lock(self, is_held: bool) -> None:
            import ctypes
            import msvcrt

            # Processes share the file's position, so the lock's first byte, 0, comes in an
            # OVERLAPPED structure. The flag 2 makes the lock exclusive.
            kernel = ctypes.WinDLL("kernel32", use_last_error=True)
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(self._descriptor))
            region = (0, 1, 0, (ctypes.c_uint64 * 4)())
            if is_held:
                is_done = kernel.LockFileEx(handle, 2, *region)
            else:
                is_done = kernel.UnlockFileEx(handle, *region)
            if not is_done:
                raise ctypes.WinError(ctypes.get_last_error())

        def __getstate__(self) -> Any:
            import msvcrt
            from multiprocessing.reduction import DupHandle

            return DupHandle(msvcrt.get_osfhandle(self._descriptor), 0x12019F)  # read and write

        def __setstate__(self, handle: Any) -> None:
            import msvcrt

            _File.__init__(self, msvcrt.open_osfhandle(handle.detach(), os.O_BINARY))

    else:

        def _set_lock(self, is_held: bool) -> None:
            import fcntl

            fcntl.lockf(self._descriptor, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)

        def __getstate__(self) -> Any:
            from multiprocessing.reduction import DupFd

            return DupFd(self._descriptor)

        def __setstate__(self, descriptor: Any) -> None:
            _File.__init__(self, descriptor.detach())


def _before_fork() -> None:
    _lock.acquire()
    for count in list(_counts):
        count.before_new_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
    )
