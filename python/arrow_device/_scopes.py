"""A framework's allocator or stream, for the calls in a block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native, _share


class _Open(threading.local):
    """This thread's default, followed by the settings of its open blocks."""

    def __init__(self) -> None:
        self.settings: list[Any] = []

    @contextmanager
    def block(self, setting: Any) -> Iterator[None]:
        settings, previous = self.settings, setting.install()
        settings += [setting] if settings else [previous, setting]
        try:
            yield
        finally:
            # Tasks and generators leave blocks in any order, and a stream may end with its block.
            settings.remove(setting)
            settings[-1].install()
            if len(settings) == 1:
                settings.clear()


_ALLOCATORS, _STREAMS = _Open(), _Open()


@contextmanager
def use_allocator(framework: object) -> Iterator[None]:
    """Take this thread's results from a framework's allocator, as in `use_allocator(torch)`.

    `framework` is a module, tensor class or tensor with DLPack's C exchange API, "shared" for the
    memory of `share`, or None for the default. Scopes nest.
    """
    allocator = _native.Allocator(framework)
    if isinstance(framework, str):
        _share.register()
    with _ALLOCATORS.block(allocator):
        yield


@contextmanager
def use_stream(stream: Any, *, device: object = None) -> Iterator[None]:
    """Run this thread's transfers and kernels on a CUDA stream, which has to outlive the block.

    `stream` is PyTorch's, has `__cuda_stream__` as CuPy's and Numba's do, or is a handle or None
    for the default. Its `device` is by default its own, or else the thread's current GPU.

    >>> import arrow_device as ad, torch
    >>> with ad.use_stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
    ...     ad.from_dlpack(torch.ones(2), copy=True).tolist()
    [1.0, 1.0]
    """
    if hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
    else:
        handle = getattr(stream, "cuda_stream", stream)
    if handle is not None and not isinstance(handle, int):
        raise TypeError(f"`stream` is a {type(stream).__name__}; give a CUDA stream or its handle")
    if device is None:
        own = str(getattr(stream, "device", ""))
        ordinal = getattr(stream, "device_id", -1)
        device = own if own.startswith("cuda:") else f"cuda:{ordinal}" if ordinal >= 0 else "cuda"
    with _STREAMS.block(_native.Stream(handle, device)):
        yield
