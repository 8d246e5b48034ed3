"""Zero-copy exchange between Apache Arrow, ML frameworks and CUDA.

Inputs are anything with the Arrow PyCapsule or DLPack protocol, and outputs offer the same, so
`torch.from_dlpack(tensor)`, `pyarrow.array(array)` and `pyarrow.record_batch(batch)` just work.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._extension_types import register_pyarrow_types
from ._loader import Column, Loader, Matrix, Padded
from ._native import (
    Array,
    Batch,
    Ragged,
    Tensor,
    from_dlpack,
    from_matrix,
    from_ragged,
    pad,
    release_memory,
    set_max_threads,
    take,
    to_arrow,
    to_device,
    to_matrix,
    to_ragged,
    to_tensor,
    unpad,
    validity,
)

__version__: str = _native.__version__

__all__ = [
    "Array",
    "Batch",
    "Column",
    "Loader",
    "Matrix",
    "Padded",
    "Ragged",
    "Tensor",
    "from_dlpack",
    "from_matrix",
    "from_ragged",
    "pad",
    "register_pyarrow_types",
    "release_memory",
    "set_max_threads",
    "take",
    "to_arrow",
    "to_device",
    "to_matrix",
    "to_ragged",
    "to_tensor",
    "unpad",
    "use_allocator",
    "validity",
]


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


def _unpickle(version: int, kind: str, data: object, *details: object) -> object:
    # Stored pickles call this by name, so it never moves.
    return _native.unpickle(version, kind, data, *details)
