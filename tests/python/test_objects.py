"""Our objects where Python's users expect them to behave as their own do."""

import itertools
import pickle
import subprocess
import sys

import arrow_device as ad
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

VALUES = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
KEYS = [0, -1, np.int8(2), None, ..., slice(None), slice(1, None, 2), slice(None, None, -2)]
KEYS += [slice(9, 1), slice(-99, 10**30), slice(2, 0, -1), 7]


def test_indexing_is_numpys():
    source = VALUES.transpose(2, 0, 1)[::-1]
    tensor = ad.from_dlpack(source)
    for key in [*KEYS, *(it for n in (0, 2, 3, 4) for it in itertools.product(KEYS, repeat=n))]:
        try:
            expected = source[key]
        except IndexError:
            with pytest.raises(IndexError):
                tensor[key]
            continue
        found = tensor[key]
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist()), key
        if expected.ndim and expected.size:
            assert found.data_ptr() == expected.ctypes.data


@pytest.mark.parametrize("key", [[0], True, "a", 1.0, np.array([0, 1])], ids=repr)
def test_other_keys_are_refused(key):
    with pytest.raises((TypeError, IndexError), match="numpy"):
        ad.from_dlpack(VALUES)[key]


def test_a_view_keeps_names_and_writability():
    column = ad.to_arrow(VALUES, dim_names=["n", "h", "w"])
    assert ad.to_tensor(column)[:, 0].dim_names[1:] == ("w",)
    assert not ad.to_tensor(column)[0].writable
    own = ad.to_tensor(column, writable=True)
    own[1].numpy()[:] = 0
    assert own[1].tolist() == [[0] * 5] * 4


def test_a_tensor_tells_what_it_holds():
    tensor = ad.from_dlpack(VALUES)
    assert (tensor.nbytes, tensor[:, ::2].nbytes, tensor.dtype) == (120, 60, "int16")
    assert tensor.numpy().ctypes.data == VALUES.ctypes.data
    assert ad.from_dlpack(torch.tensor([1.5], dtype=torch.bfloat16)).tolist() == [1.5]
    assert all(part in repr(tensor) for part in ("(3, 4, 5)", "int16", "cpu"))


def test_neighbours_still_take_a_tensor():
    tensor = ad.to_tensor(pa.array([1, 2, 3]))
    assert pa.array(tensor).to_pylist() == pd.Series(tensor).tolist() == [1, 2, 3]
    assert torch.tensor(tensor).tolist() == np.array(tensor).tolist() == [1, 2, 3]


def test_arrays_and_batches_show_their_types():
    array = ad.to_arrow(VALUES, name="image")
    assert "int16" in array.type and "[4, 5]" in array.type and array.type in repr(array)
    batch = ad.from_matrix(np.ones((3, 2), np.float32), ["a", 'b"'])
    assert list(batch) == ["a", 'b"'] and batch.column_types == ["Float32"] * 2
    assert "a" in batch and "c" not in batch and 1 not in batch
    assert "Float32" in repr(batch)


@pytest.mark.parametrize("protocol", [4, 5])
def test_ragged_pickles(protocol):
    tensors = ad.from_ragged(np.arange(8), [0, 6, 8], np.int32([[2, 3], [1, 2]]))
    for column in tensors, pa.array([[1], [], [2, 3]])[1:]:
        ragged = ad.to_ragged(column)
        again = pickle.loads(pickle.dumps(ragged, protocol))
        assert [row.tolist() for row in again] == [row.tolist() for row in ragged]
        assert repr(again) == repr(ragged) and "int64" in repr(again)


PROGRAM = """
import numpy as np, torch, arrow_device as ad
from torch.utils.data import DataLoader

def train(table: ad.Batch) -> float:
    loader = ad.Loader(table, batch_size=32, columns={"x": "a", "y": ad.Output.padded(mask=False)})
    for batch in DataLoader(loader, batch_size=None):
        print(batch["x"].shape)
    for own in loader:
        torch.from_dlpack(own["x"])
    values, valid = ad.to_masked(table["a"], dtype=np.float32)
    column = ad.to_arrow(values[1:, ..., None], valid=valid[1:])
    print([name for name in table if "a" in table], column.type, ad.take(column, [[0]]).nbytes)
    return float(np.asarray(values).sum() + values.numpy().sum() + len(ad.to_ragged(column)[0]))

ad.to_tensor(3)  # type: ignore[arg-type]
"""


def test_a_users_program_passes_mypy(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", "--implicit-reexport", "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_an_element_behaves_as_its_number():
    tensor = ad.from_dlpack(np.array([0, 2**62 + 1]))
    assert (int(tensor[1]), float(tensor[0]), bool(tensor[0])) == (2**62 + 1, 0.0, False)
    assert tensor[1] == 2**62 + 1 and tensor[0] != 1 and tensor[1] == tensor[-1]
    assert tensor and not tensor[:0] and tensor in {tensor} and tensor != tensor[:]
    with pytest.raises(TypeError, match="rank 0"):
        int(tensor)
