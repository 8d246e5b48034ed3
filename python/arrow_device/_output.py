"""What each of a loader's batches holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

_Shape = int | Iterable[int | None] | None


@dataclass(frozen=True, init=False)
class Output:
    """One named entry of a loader's batches. Make it with one of the class methods."""

    # The attributes are a stored format, and a new one needs a default.
    _source: str | tuple[str, ...] | None = None
    _dtype: object = None
    _fill: float | None = None
    _padding: tuple[int | tuple[int | None, ...] | None, str, object] | None = None
    _max_length: int | None = None
    _multiple_of: int | None = None
    _mask: str | bool = True
    _stored: object = None
    _shape: tuple[int | None, ...] | None = None
    _form: Literal["arrow", "ragged", "row_index"] | None = None

    def __init__(self) -> None:
        raise TypeError("make an Output with Output.column, padded, ragged, matrix and so on")

    @classmethod
    def _new(cls, **attributes: object) -> Self:
        output = object.__new__(cls)
        vars(output).update(attributes)
        return output

    @classmethod
    def column(
        cls,
        name: str | None = None,
        *,
        dtype: object = None,
        fill: float | None = None,
        shape: _Shape = None,
        stored: object = None,
    ) -> Self:
        """A column as `to_tensor` gives it, by default the one with the output's name."""
        return cls._new(
            _source=_name(name), _dtype=dtype, _fill=fill, _shape=_lengths(shape), _stored=stored
        )

    @classmethod
    def padded(
        cls,
        name: str | None = None,
        *,
        length: _Shape = None,
        max_length: int | None = None,
        multiple_of: int | None = None,
        mask: str | bool = True,
        fill: float = 0,
        dtype: object = None,
        shape: _Shape = None,
        stored: object = None,
        side: Literal["left", "right"] = "right",
        truncate: Literal["left", "right"] | bool | None = None,
    ) -> Self:
        """A ragged column as `pad` gives it.

        `mask` is the mask's name, or False to leave it out. By default it is the output's name,
        and `_mask`.
        """
        padding = (tuple(length) if isinstance(length, Iterable) else length, side, truncate)
        return cls._new(
            _source=_name(name),
            _dtype=dtype,
            _fill=fill,
            _shape=_lengths(shape),
            _stored=stored,
            _padding=padding,
            _max_length=max_length,
            _multiple_of=multiple_of,
            _mask=mask,
        )

    @classmethod
    def ragged(
        cls,
        name: str | None = None,
        *,
        dtype: object = None,
        fill: float | None = None,
        shape: _Shape = None,
        stored: object = None,
    ) -> Self:
        """A ragged column's values end to end, as `to_ragged` gives them.

        Under the output's name and `_offsets` come int64 offsets, one more than there are rows, as
        `EmbeddingBag(include_last_offset=True)` takes them. Tensors also yield `_shapes`.
        """
        column = cls.column(name, dtype=dtype, fill=fill, shape=shape, stored=stored)
        return cls._new(**vars(column), _form="ragged")

    @classmethod
    def matrix(
        cls, names: Iterable[str], *, dtype: object = None, fill: float | None = None
    ) -> Self:
        """Several columns as `to_matrix` gives them."""
        if isinstance(names, str):
            raise TypeError("`names` has to be a list of names, not one string")
        return cls._new(_source=tuple(names), _dtype=dtype, _fill=fill)

    @classmethod
    def arrow(cls, name: str | None = None) -> Self:
        """A column of any type as an `Array` on the host, which `convert` leaves alone.

        It has the first batch's or file's type, to which other kinds of string, binary and list
        are converted. `pyarrow.array(it).to_pylist()` gives its values.
        """
        return cls._new(_source=_name(name), _form="arrow")

    @classmethod
    def row_index(cls) -> Self:
        """Each row's place in the source as an int64, counted through all its files or batches."""
        return cls._new(_form="row_index")


def _lengths(shape: _Shape) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    return tuple(shape) if isinstance(shape, Iterable) else (shape,)


def _name(name: object) -> str | None:
    if name is None or isinstance(name, str):
        return name
    raise TypeError(f"a column's name has to be a string, not {name!r}; for several, use `matrix`")


def named_outputs(columns: Sequence[str] | Mapping[str, Output | str] | None) -> dict[str, Output]:
    if columns is None:
        return {}
    if isinstance(columns, str) or not len(columns):
        raise TypeError("`columns` has to be a list of names or a dict, with at least one entry")
    if not isinstance(columns, Mapping):
        if not all(isinstance(name, str) for name in columns):
            raise TypeError("`columns` has to hold names; to give an Output, make it a dict")
        return {name: Output.column() for name in columns}
    for name, output in columns.items():
        if not isinstance(output, Output | str):
            raise TypeError(
                f"columns[{name!r}] has to be a column's name or an Output, such as "
                "`Output.matrix` for several columns"
            )
    return {name: Output.column(it) if isinstance(it, str) else it for name, it in columns.items()}
