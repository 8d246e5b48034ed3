"""Shared memory, and its way through `multiprocessing`, which is imported on first use."""

import functools
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any, cast

from . import _count, _native
from ._native import Array, Batch, Ragged, Tensor

# How long a child that has finished waits for its receivers.
EXIT_WAIT_SECONDS = 5.0


def share(data: object) -> Any:
    """A tensor, Arrow data, a `Ragged` or a dict of those in shared memory. Needs Unix.

    As `to_device`, it makes one copy, or none if the data is there already. `multiprocessing` then
    passes a descriptor in place of the values, and the receiver has the same memory. The sender has
    to live until then. `pickle.dumps` still stores the values.

    >>> import numpy, arrow_device as ad
    >>> shared = ad.share(numpy.ones(3))
    >>> ad.share(shared) is shared
    True
    """
    if isinstance(data, Mapping):
        return {name: share(it) for name, it in data.items()}
    if isinstance(data, Ragged):
        rebuild, parts = cast(Any, data).__reduce_ex__(4)
        return rebuild(*(share(it) if isinstance(it, Tensor) else it for it in parts))
    shared = _native.share(data)
    register()
    return shared


@functools.cache
def register() -> None:
    """Have `multiprocessing` pass shared memory by its descriptors."""
    from multiprocessing import reduction, util

    for kind in (Tensor, Array, Batch):
        reduction.register(kind, _reduce)

    def wait_at_exit(_: object) -> None:
        # Queues are closed at priority 10, and the socket that serves descriptors is removed at 0.
        util.Finalize(None, _wait_for_receivers, exitpriority=5)

    wait_at_exit(None)
    util.register_after_fork(_reduce, wait_at_exit)


class _File:
    """A descriptor on its way. Pickle sends one object once, however many views refer to it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> Any:
        from multiprocessing import context, reduction

        descriptor = self._descriptor
        if (starting := context.get_spawning_popen()) is not None:
            # A process that is being started takes only the number, and uses it later.
            descriptor = os.dup(descriptor)
            weakref.finalize(starting, os.close, descriptor)
        return _fetch, (reduction.DupFd(descriptor),)


_files: "weakref.WeakValueDictionary[int, _File]" = weakref.WeakValueDictionary()


def _reduce(data: Tensor | Array | Batch) -> Any:
    described = _native.describe_shared(data)
    if described is None:
        return data.__reduce_ex__(4)
    descriptors, description = described
    return _receive, ([_files.setdefault(it, _File(it)) for it in descriptors], description)


def _fetch(handle: Any) -> Tensor:
    try:
        descriptor = handle.detach()
    except (OSError, EOFError, RuntimeError) as error:
        raise RuntimeError(
            "shared memory could not be fetched from its sender; keep the sender alive until it "
            "has arrived, and send it once for each receiver. If either process has run out of "
            "descriptors, raise `ulimit -n`"
        ) from error
    try:
        return _native.map_file(descriptor)
    finally:
        os.close(descriptor)


def _receive(files: list[Tensor], description: object) -> object:
    register()
    return _native.map_shared(files, description)


def _wait_for_receivers() -> None:
    """A receiver fetches each descriptor from the sender, which therefore has to be there."""
    from multiprocessing import parent_process, queues, resource_sharer, util

    # PyTorch keeps a worker for as long as its batches are wanted.
    if parent_process() is None or _count.worker_info() is not None:
        return
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    # A queue's thread may have yet to pickle. `cancel_join_thread` takes it off this list.
    join = cast(Any, queues.Queue)._finalize_join
    for finalizer in list(cast(Any, util)._finalizer_registry.values()):
        if finalizer._callback is join and (thread := finalizer._args[0]()):
            thread.join(max(deadline - time.monotonic(), 0))
    unfetched = cast(Any, resource_sharer)._resource_sharer._cache
    while unfetched and time.monotonic() < deadline:
        time.sleep(0.005)
    resource_sharer.stop(EXIT_WAIT_SECONDS)  # the last one may still be on its way
