"""Zero-copy exchange between Apache Arrow, ML frameworks and CUDA.

Inputs are anything with the Arrow PyCapsule or DLPack protocol, and outputs offer the same, so
`torch.from_dlpack(tensor)`, `pyarrow.array(array)` and `pyarrow.record_batch(batch)` just work.
"""

from . import _extension_types, _native
from ._extension_types import register_pyarrow_types
from ._loader import Loader
from ._native import (
    Array,
    Batch,
    Ragged,
    Tensor,
    from_dlpack,
    from_matrix,
    from_ragged,
    load_cuda_kernels,
    pad,
    release_memory,
    set_max_threads,
    take,
    to_arrow,
    to_device,
    to_masked,
    to_matrix,
    to_ragged,
    to_tensor,
    unpad,
    validity,
)
from ._output import Output
from ._scopes import use_allocator, use_stream
from ._share import share

__version__: str = _native.__version__

__all__ = [
    "Array",
    "Batch",
    "Loader",
    "Output",
    "Ragged",
    "Tensor",
    "from_dlpack",
    "from_matrix",
    "from_ragged",
    "load_cuda_kernels",
    "pad",
    "register_pyarrow_types",
    "release_memory",
    "set_max_threads",
    "share",
    "take",
    "to_arrow",
    "to_device",
    "to_masked",
    "to_matrix",
    "to_ragged",
    "to_tensor",
    "unpad",
    "use_allocator",
    "use_stream",
    "validity",
]


# Stored pickles name these classes and the function below, so those names never move.
Loader.__module__ = Output.__module__ = __name__


def _unpickle(version: int, kind: str, data: object, *details: object) -> object:
    if (version, kind) == (1, "element_type"):
        return _extension_types.element_type(data)
    return _native.unpickle(version, kind, data, *details)
