"""Results from a framework's allocator."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _native


@contextmanager
def use_allocator(framework: object) -> Iterator[None]:
    """Take this thread's results from a framework's allocator, as in `use_allocator(torch)`.

    `framework` is a module, tensor class or tensor with DLPack's C exchange API, or None for the
    default. Scopes nest.
    """
    previous = _native.Allocator(framework).install()
    try:
        yield
    finally:
        previous.install()
