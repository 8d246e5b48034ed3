"""What each released version wrote, as tests/fixtures keeps it, still opens."""

import json
import pickle
import runpy
from pathlib import Path

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = [FIXTURES / version for version in ["0.1.0"]]
CUBE = np.arange(48, dtype="int32").reshape(2, 2, 3, 4)
NAMES = ("", "höhe", 'say "w"', "c")


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("protocol", [4, 5])
def test_pickles(folder, protocol):
    stored = (folder / f"protocol{protocol}.pickle").read_bytes()
    objects = pickle.loads(stored)
    assert b"arrow_device._" not in stored, "a private module's name would have to stay for good"

    assert_array_equal(objects["tensor"], CUBE, strict=True)
    assert (objects["tensor"].dim_names, objects["tensor"].writable) == (NAMES, False)
    for name, dtype in [("writable", "float64"), ("bfloat16", "bfloat16")]:
        assert (objects[name].dtype, objects[name].writable) == (dtype, True)
        assert np.asarray(objects[name]).tolist() == [0.5, 2]
    assert objects["array"].name == "x"
    assert_array_equal(pa.array(objects["array"]).to_numpy_ndarray(), CUBE, strict=True)
    batch = pa.record_batch(objects["batch"])
    assert batch.to_pydict() == {"a": [1, None, 3], "b": [0.5, 1.5, 2.5], "l": [[1], [], [2, 3]]}
    assert batch.schema.metadata == {b"key": b"value"}
    assert objects["pyarrow type"].extension_name == "arrow_device.complex64"

    first, last = objects["loader"]
    assert {name: (it.dtype, np.asarray(it).tolist()) for name, it in first.items()} == {
        "a": ("int8", [1, -1]),
        "m": ("float32", [[0.5, 1], [1.5, 0]]),
        "p": ("int64", [[0, 0, 1], [0, 0, 0]]),
        "p_mask": ("bool", [[False, False, True], [False, False, False]]),
    }
    assert np.asarray(last["p"]).tolist() == [[0, 2, 3]]


@pytest.mark.parametrize("folder", FOLDERS)
def test_columns(folder):
    stream = pa.ipc.open_stream(folder / "columns.arrows").read_all()
    for table in [stream, pq.read_table(folder / "columns.parquet")]:
        tensor = ad.to_tensor(table["permuted"])
        assert_array_equal(tensor, CUBE.transpose(0, 3, 1, 2), strict=True)
        assert tensor.dim_names == NAMES
        assert_array_equal(ad.to_ragged(table["variable"])[1], np.arange(2, 8).reshape(3, 2))
        complex64 = np.asarray(ad.to_tensor(table.select(["complex64"])))
        assert (complex64.dtype, complex64.tobytes()) == ("complex64", bytes(range(16)))


@pytest.mark.parametrize("protocol", [4, 5])
def test_ragged_rows_and_loaders_in_mid_epoch(protocol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(runpy.run_path(FIXTURES / "write_pickles.py")["ROWS"], "rows.parquet")
    stored = (FIXTURES / f"0.1.1/protocol{protocol}.pickle").read_bytes()
    objects = pickle.loads(stored)
    assert b"arrow_device._" not in stored, "a private module's name would have to stay for good"

    assert [row.tolist() for row in objects["lists"]] == [[0], [1, 2]]
    (tensor,) = objects["tensors"]
    assert (tensor.tolist(), tensor.dim_names) == ([[0, 3], [1, 4], [2, 5]], ("w", "höhe"))
    for loader in [objects["table loader"], objects["file loader"]]:
        assert loader.epoch == 3
        (batch,) = loader
        assert pa.array(batch.pop("id")).to_pylist() == ["x", "z"]
        assert all(tensor.writable for tensor in batch.values())
        assert {name: tensor.tolist() for name, tensor in batch.items()} == {
            "l": [[3, 4], [5, 0]],
            "seen": [[True, True], [True, False]],
            "raw": [[[97, 98]]] * 2,
            "row": [1, 3],
        }


def test_loader_states(tmp_path):
    stored = json.loads((FIXTURES / "0.1.1/states.json").read_text())
    write = runpy.run_path(FIXTURES / "write_states.py")["write_sources"]
    sources = write(tmp_path, stored["files"])
    for case in stored["cases"]:
        loader = ad.Loader(sources[case["state"]["source"]], rows=97, **case["options"])
        loader.load_state_dict(case["state"])
        assert [batch["id"].tolist() for batch in loader] == case["rows"]


def test_a_filtered_dataset_of_0_1_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(FIXTURES / "write_filtered.py")
    script["write_files"]()
    stored = json.loads((FIXTURES / "0.1.1-filtered/state.json").read_text())
    with pytest.warns(match="`filter=`"):
        loader = script["open_loader"]()
    loader.load_state_dict(stored["state"])
    pickled = pickle.loads((FIXTURES / "0.1.1-filtered/loader.pickle").read_bytes())
    for resumed in [loader, pickled]:
        assert [batch["id"].tolist() for batch in resumed] == stored["rows"]


def test_states_of_format_2(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(FIXTURES / "write_chosen.py")
    script["write_files"]()
    stored = json.loads((FIXTURES / "0.1.2/states.json").read_text())
    for name, case in stored.items():
        (loader := script["open_loader"](name)).load_state_dict(case["state"])
        assert [batch["id"].tolist() for batch in loader] == case["rows"]
    pickled = pickle.loads((FIXTURES / "0.1.2/loader.pickle").read_bytes())
    assert [batch["id"].tolist() for batch in pickled] == stored["dataset"]["rows"]


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="upgrade"):
        ad._unpickle(2, "tensor", b"")
    with pytest.raises(ValueError, match="upgrade"):
        ad.Loader.__new__(ad.Loader).__setstate__((3, {}))


def test_the_package_shows_only_its_public_names():
    assert {name for name in dir(ad) if not name.startswith("_")} == set(ad.__all__)
