"""What a call costs when there is next to nothing to copy, beside what it cannot avoid.

python benches/small.py [WORD ...]
"""

import sys
from decimal import Decimal
from functools import partial

import arrow_device as ad
import numpy as np
import pyarrow as pa
import torch
from race import floats, rng, seconds


def batch(rows, width):
    return pa.record_batch(floats(rows, width), names=[f"c{i}" for i in range(width)])


def to_matrix(rows, width):
    data = batch(rows, width)
    np.testing.assert_array_equal(ad.to_matrix(data), data.to_tensor(row_major=True))
    return partial(ad.to_matrix, data), data.__arrow_c_array__, "pyarrow's export alone"


def to_tensor(column):
    return partial(ad.to_tensor, column), column.__arrow_c_array__, "pyarrow's export alone"


def to_column():
    matrix = torch.rand(8, 16)

    def by_hand():
        return pa.FixedSizeListArray.from_arrays(pa.array(matrix.numpy().reshape(-1)), 16)

    def ours():
        return pa.array(ad.to_arrow(matrix, kind="fixed_size_list"))

    assert ours() == by_hand()
    return ours, by_hand, "by hand, through NumPy"


def to_numpy(make_ours, make_peer, name):
    return lambda: np.from_dlpack(make_ours()), lambda: np.from_dlpack(make_peer()), name


def own_export():
    array = np.zeros((100, 8, 8), "float32")
    tensor = ad.from_dlpack(array)
    return to_numpy(lambda: tensor, lambda: array, "that of a NumPy array")


def tensor_column():
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((100, 8, 8), "float32"))
    return to_numpy(lambda: ad.to_tensor(column), lambda: column, "pyarrow's own DLPack export")


def decimals():
    units = [Decimal(10**18 + int(it)).scaleb(-18) for it in rng.integers(0, 10**17, 1000)]
    column = pa.array(units * 1000, pa.decimal128(38, 18))
    assert ad.to_tensor(column, dtype="float64")[:1000].tolist() == [float(it) for it in units]
    ours = partial(ad.to_tensor, column, dtype="float64")
    return ours, partial(column.cast, pa.float64()), "pyarrow's cast"


VALUES = pa.array(rng.random(64 * 16, "float32"))
CASES = {
    **{
        f"`to_matrix`, {rows} x {width:,}": lambda size=(rows, width): to_matrix(*size)
        for width in (48, 1000)
        for rows in (1, 64)
    },
    "`to_tensor` of a flat column": lambda: to_tensor(VALUES),
    "`to_tensor` of fixed-size lists": lambda: to_tensor(
        pa.FixedSizeListArray.from_arrays(VALUES, 16)
    ),
    "`to_tensor` of 64 lists": lambda: to_tensor(
        pa.ListArray.from_arrays(range(0, 1025, 16), VALUES)
    ),
    "an 8 x 16 PyTorch matrix to a pyarrow column": to_column,
    "`np.from_dlpack` of a `Tensor`": own_export,
    "a tensor column to NumPy": tensor_column,
    "a million `decimal128(38, 18)` to `float64`": decimals,
}


def repeated(call, times):
    def run():
        for _ in range(times):
            call()

    return run


if __name__ == "__main__":
    print("| Call | Ours, us | Baseline | us | Ours / baseline |\n|---|--:|---|--:|--:|")
    for name, prepare in CASES.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        ours, peer, baseline = prepare()
        times = 1 if "million" in name else 20 if "to_matrix" in name else 500
        both = seconds({"ours": repeated(ours, times), "peer": repeated(peer, times)}, rounds=9)
        ours, peer = (it / times * 1e6 for it in both.values())
        shown = [f"{it:.3g}" if it < 1000 else f"{it:,.0f}" for it in (ours, peer)]
        print(f"| {name} | {shown[0]} | {baseline} | {shown[1]} | {ours / peer:.1f}x |", flush=True)
