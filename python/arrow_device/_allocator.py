"""Results from a framework's allocator."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _native, _share


@contextmanager
def use_allocator(framework: object) -> Iterator[None]:
    """Take this thread's results from a framework's allocator, as in `use_allocator(torch)`.

    `framework` is a module, tensor class or tensor with DLPack's C exchange API, "shared" for the
    memory of `share`, or None for the default. Scopes nest.
    """
    allocator = _native.Allocator(framework)
    if isinstance(framework, str):
        _share.register()
    previous = allocator.install()
    try:
        yield
    finally:
        previous.install()
