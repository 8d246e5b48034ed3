from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import Any, Literal, Protocol, Self, SupportsIndex, TypeAlias, final, type_check_only

__version__: str
__all__ = [
    "Allocator",
    "Array",
    "Batch",
    "Epoch",
    "Loader",
    "Ragged",
    "Tensor",
    "__version__",
    "from_dlpack",
    "from_matrix",
    "from_ragged",
    "pad",
    "release_memory",
    "set_max_threads",
    "take",
    "to_arrow",
    "to_device",
    "to_masked",
    "to_matrix",
    "to_ragged",
    "to_tensor",
    "unpad",
    "unpickle",
    "validity",
    "wait_for_loaders",
]

@type_check_only
class _HasArray(Protocol):
    def __arrow_c_array__(self) -> Any: ...

@type_check_only
class _HasDeviceArray(Protocol):
    def __arrow_c_device_array__(self) -> Any: ...

@type_check_only
class _HasStream(Protocol):
    def __arrow_c_stream__(self) -> Any: ...

@type_check_only
class _HasDeviceStream(Protocol):
    def __arrow_c_device_stream__(self) -> Any: ...

_Arrow: TypeAlias = _HasArray | _HasDeviceArray | _HasStream | _HasDeviceStream
# Anything with `__dlpack__`, or a capsule, which has no type of its own before Python 3.13.
_Dlpack: TypeAlias = object
_Shape: TypeAlias = int | Iterable[int | None] | None
_Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
_Side: TypeAlias = Literal["left", "right"]

@final
class Tensor:
    __dlpack_c_exchange_api__: Any
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def dim_names(self) -> tuple[str, ...] | None: ...
    @property
    def writable(self) -> bool: ...
    @property
    def nbytes(self) -> int: ...
    def numpy(self) -> Any: ...
    def tolist(self) -> Any: ...
    def __getitem__(self, key: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def data_ptr(self) -> int: ...
    def contiguous(self) -> Tensor: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any: ...
    def __jax_array__(self) -> Any: ...
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]: ...

@type_check_only
class _ArrowExport:
    @property
    def device(self) -> str: ...
    def __len__(self) -> int: ...
    def __arrow_c_schema__(self) -> Any: ...
    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[Any, Any]: ...
    def __arrow_c_stream__(self, requested_schema: object = None) -> Any: ...
    def __arrow_c_device_array__(
        self, requested_schema: object = None, **kwargs: object
    ) -> tuple[Any, Any]: ...
    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **kwargs: object
    ) -> Any: ...

@final
class Array(_ArrowExport):
    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...
    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]: ...

@final
class Batch(_ArrowExport):
    @property
    def column_names(self) -> list[str]: ...
    @property
    def column_types(self) -> list[str]: ...
    def __contains__(self, name: object, /) -> bool: ...
    def __iter__(self) -> Iterator[str]: ...
    def __getitem__(self, name: str, /) -> Array: ...
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]: ...

@final
class Ragged:
    @property
    def values(self) -> Tensor: ...
    @property
    def offsets(self) -> Tensor: ...
    @property
    def shapes(self) -> Tensor | None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, row: SupportsIndex, /) -> Tensor: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __reduce__(self) -> tuple[Any, ...]: ...

def to_tensor(
    column: _Arrow,
    *,
    dtype: object = None,
    fill: float | None = None,
    shape: _Shape = None,
    stored: object = None,
    copy: bool | None = None,
    writable: bool = False,
) -> Tensor: ...
def to_masked(
    column: _Arrow,
    *,
    dtype: object = None,
    fill: float | None = None,
    shape: _Shape = None,
    stored: object = None,
    copy: bool | None = None,
    writable: bool = False,
) -> tuple[Tensor, Tensor]: ...
def validity(column: _Arrow, *, shape: _Shape = None, stored: object = None) -> Tensor: ...
def from_dlpack(x: _Dlpack, *, copy: bool | None = None) -> Tensor: ...
def to_arrow(
    tensor: _Dlpack,
    *,
    valid: object = None,
    field: object = None,
    kind: Literal["fixed_shape_tensor", "fixed_size_list", "list"] | None = None,
    permuted: bool = False,
    copy: bool | None = None,
    bool8: bool = False,
    dim_names: Iterable[str] | None = None,
    name: str = "",
) -> Array: ...
def to_matrix(
    table: _Arrow,
    *,
    columns: Iterable[str] | None = None,
    dtype: object = None,
    fill: float | None = None,
    order: Literal["C", "F"] = "C",
    out: _Dlpack = None,
) -> Tensor: ...
def from_matrix(matrix: _Dlpack, names: Iterable[str], *, copy: bool | None = None) -> Batch: ...
def pad(
    column: _Arrow,
    *,
    length: _Shape = None,
    max_length: int | None = None,
    multiple_of: int | None = None,
    fill: float = 0,
    dtype: object = None,
    shape: _Shape = None,
    stored: object = None,
    side: _Side = "right",
    truncate: _Side | bool | None = None,
) -> tuple[Tensor, Tensor]: ...
def unpad(values: _Dlpack, mask: _Dlpack) -> Array: ...
def take(
    column: _Arrow,
    indices: object,
    *,
    dtype: object = None,
    fill: float | None = None,
    shape: _Shape = None,
    stored: object = None,
) -> Tensor: ...
def to_ragged(
    column: _Arrow,
    *,
    dtype: object = None,
    fill: float | None = None,
    shape: _Shape = None,
    stored: object = None,
    copy: bool | None = None,
) -> Ragged: ...
def from_ragged(values: _Dlpack, offsets: object, shapes: object = None) -> Array: ...
def to_device(data: object, device: object) -> Any: ...
def set_max_threads(threads: int) -> None: ...
def release_memory() -> None: ...

# What follows serves the package's Python half, and is not public.

@final
class Allocator:
    def __new__(cls, framework: object) -> Self: ...
    def install(self) -> Allocator: ...

@final
class Loader:
    def __new__(cls, table: object, settings: object) -> Self: ...
    def batches(self) -> int | None: ...
    def epoch(
        self, stream: object, rest: Iterator[object] | None, number: int, worker: tuple[int, int]
    ) -> Epoch: ...

@final
class Epoch:
    def __iter__(self) -> Self: ...
    def __next__(self) -> dict[str, Tensor]: ...
    def close(self) -> None: ...

def wait_for_loaders() -> None: ...
def unpickle(version: int, kind: str, data: object, *details: object) -> object: ...
