"""Our element types as pyarrow extension types."""

from contextlib import suppress
from functools import cache
from typing import Any

_FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
_SIZES = {
    "lance.bfloat16": 2,
    "arrow_device.complex32": 4,
    "arrow_device.complex64": 8,
    "arrow_device.complex128": 16,
    **{f"arrow_device.float8_{name}": 1 for name in _FLOAT8},
}


@cache
def element_type(name: str) -> Any:
    import pyarrow as pa

    class ElementType(pa.ExtensionType):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(pa.binary(_SIZES[name]), name)

        def __arrow_ext_serialize__(self) -> bytes:
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage: Any, metadata: bytes) -> Any:
            if storage != pa.binary(_SIZES[name]):
                raise TypeError(f"{name} is stored as {_SIZES[name]} bytes, not as {storage}")
            return cls()

        def __reduce__(self) -> tuple[Any, ...]:
            from . import _unpickle

            return _unpickle, (1, "element_type", name)

    return ElementType()


def register_pyarrow_types() -> None:
    """Make pyarrow keep bfloat16, complex and 8-bit float types on a bare array.

    Without this they survive only on a field: in a record batch, a file, or inside a list. A name
    that is registered already, by Lance for example, is left as it is.
    """
    import pyarrow as pa

    for name in _SIZES:
        with suppress(pa.ArrowKeyError):
            pa.register_extension_type(element_type(name))
