"""The loader's Python half. Its scheduling is tested in Rust."""

import pickle
import subprocess
import sys
from pathlib import Path

import arrow_device as ad
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal

TABLE = pa.table(
    {"id": range(100), "x": np.arange(100) / 2, "tokens": [[i] * (i % 4) for i in range(100)]}
)
SOURCES = {
    "table": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "polars": lambda: pl.DataFrame(TABLE),
    "duckdb": lambda: duckdb.from_arrow(TABLE),
    "function": lambda: lambda: TABLE.to_reader(7),
}


def ids(batches):
    return [int(i) for batch in batches for i in np.from_dlpack(batch["id"])]


@pytest.mark.parametrize("source", SOURCES)
def test_epochs_repeat_by_seed_and_differ_by_number(source):
    loader = ad.Loader(SOURCES[source](), batch_size=32, shuffle=True, seed=1, columns=["id"])
    first, second = ids(loader), ids(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(100))
    loader.set_epoch(0)
    assert ids(loader) == first
    if source in ("duckdb", "function"):
        with pytest.raises(TypeError, match="`rows`"):
            len(loader)
    else:
        assert len(loader) == 4


def test_outputs_come_in_the_order_asked():
    columns = {
        "y": "id",
        "features": ad.Output.matrix(["x", "id"], dtype=torch.float32),
        "tokens": ad.Output.padded(length=2, fill=-1, truncate=True),
        "x": ad.Output.column(dtype="float16"),
    }
    loader = ad.Loader(TABLE.to_reader(3), batch_size=4, columns=columns, rows=100, drop_last=True)
    batch = next(iter(loader))
    assert (len(loader), list(batch)) == (25, ["y", "features", "tokens", "tokens_mask", "x"])
    assert_array_equal(
        batch["features"], np.float32([[0, 0], [0.5, 1], [1, 2], [1.5, 3]]), strict=True
    )
    assert_array_equal(batch["tokens"], [[-1, -1], [1, -1], [2, 2], [3, 3]])
    with pytest.raises(ValueError, match="a function that opens one"):
        iter(loader)


def test_a_view_is_read_only_and_an_assembled_batch_is_not():
    view = next(iter(ad.Loader(TABLE, batch_size=4, columns=["x"])))["x"]
    assert (view.data_ptr(), view.writable) == (TABLE["x"].chunk(0).buffers()[1].address, False)
    assert next(iter(ad.Loader(TABLE, batch_size=4, columns=["x"], shuffle=True)))["x"].writable


def test_mistakes_are_reported_before_the_first_batch():
    with pytest.raises(ValueError, match='"tokens" holds ragged lists'):
        ad.Loader(TABLE, batch_size=1)
    with pytest.raises(ValueError, match="`batch_size`"):
        ad.Loader(TABLE, batch_size=-1)
    with pytest.raises(TypeError, match="`source`"):
        ad.Loader(7, batch_size=1)
    with pytest.raises(TypeError, match="Output"):
        ad.Loader(TABLE, batch_size=1, columns={"id": 1})
    with pytest.raises(TypeError, match="Utf8"):
        iter(ad.Loader(pa.table({"s": ["a"]}).to_reader(), batch_size=1))


def test_a_python_sources_error_arrives_after_its_batches():
    def batches():
        yield from TABLE[:10].to_batches()
        raise OSError("the disk is gone")

    epoch = iter(
        ad.Loader(
            pa.RecordBatchReader.from_batches(TABLE.schema, batches()), batch_size=5, columns=["id"]
        )
    )
    assert ids([next(epoch), next(epoch)]) == list(range(10))
    with pytest.raises(ValueError, match="the disk is gone"):
        next(epoch)
    assert list(epoch) == []


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_a_torch_data_set(workers):
    loader = ad.Loader(
        TABLE, batch_size=16, shuffle=True, columns=["id"], convert=torch.from_dlpack
    )
    data = torch.utils.data.DataLoader(
        loader,
        batch_size=None,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    first, second = ids(data), ids(data)
    assert first != second and sorted(first) == sorted(second) == list(range(100))


def test_it_pickles_for_spawned_workers():
    loader = ad.Loader(TABLE, batch_size=16, shuffle=True, columns=["id"])
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


ENDLESS = """
    import arrow_device as ad, os, pyarrow as pa, signal, threading, time
    batch, stopped = pa.record_batch({"a": [1]}), threading.Event()

    def endless(pause):
        def batches():
            try:
                while True:
                    yield batch
                    time.sleep(pause)
            finally:
                stopped.set()
        reader = lambda: pa.RecordBatchReader.from_batches(batch.schema, batches())
        return iter(ad.Loader(reader, batch_size=1))
"""


def test_dropping_early_stops_a_python_source(python):
    assert python(ENDLESS, "next(endless(0)); print(stopped.wait(60))") == "True"


def test_the_interpreter_ends_with_an_epoch_running(python):
    assert python(ENDLESS, "epoch = endless(0.05); print(len(next(epoch)['a']))") == "1"


def test_ctrl_c_interrupts_a_wait(python):
    code = """
        epoch = endless(1000)
        next(epoch)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            next(epoch)
        except KeyboardInterrupt:
            print(list(epoch))
    """
    assert python(ENDLESS, code) == "[]"


EXAMPLE = Path(__file__).parents[2] / "examples/train.py"


def train(folder, *arguments):
    output = folder / "hidden.parquet"
    printed = subprocess.check_output(
        [sys.executable, EXAMPLE, *arguments, "--output", output], text=True
    )
    assert float(printed.split("accuracy ")[-1].split()[0]) > 0.9
    return pq.read_table(output)["hidden"].combine_chunks().to_numpy_ndarray()


def test_the_training_example_on_its_own_sample(tmp_path):
    hidden = train(tmp_path)
    assert hidden.shape == (1000, 32) and hidden.min() == 0 < hidden.max()


def test_the_training_example_goes_on_after_it_is_killed(tmp_path):
    checkpoint = ["--checkpoint", tmp_path / "checkpoint.pt"]
    command = [sys.executable, EXAMPLE, *checkpoint, "--epochs", "10000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        assert any(line.startswith(b"epoch 1, step 10 of 16") for line in run.stdout)
        run.kill()
    epochs = ["--epochs", str(torch.load(checkpoint[1])["loader"]["epoch"] + 9)]
    assert_array_equal(train(tmp_path, *checkpoint, *epochs), train(tmp_path, *epochs))


def test_the_training_example_on_the_digits(tmp_path, digits):
    assert train(tmp_path, digits).shape == (1797, 32)


def test_an_iterator_of_batches_is_a_stream():
    def batches():
        return iter(TABLE.to_batches(7))

    again = ad.Loader(batches, batch_size=16, columns=["id"])
    once = ad.Loader(batches(), batch_size=16, columns=["id"])
    expected = ids(ad.Loader(TABLE, batch_size=16, columns=["id"]))
    assert ids(again) == ids(again) == ids(once) == expected
    with pytest.raises(ValueError, match="has been read"):
        iter(once)
    assert list(ad.Loader(iter([]), batch_size=1)) == []
    with pytest.raises(TypeError, match="yields int"):
        iter(ad.Loader(iter([1]), batch_size=1))


@pytest.mark.parametrize(
    ("values", "options", "text"),
    [
        ([1, None], {}, r"Output\.column\(fill="),
        ([[1], [2, 3]], {}, r"Output\.padded"),
        (["a"], {}, "`columns`"),
        ([1], {"batch_size": 2.0}, "`batch_size`"),
        ([1], {"columns": [ad.Output.column("x")]}, "make it a dict"),
    ],
)
def test_errors_name_the_loaders_own_options(values, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        list(ad.Loader(pa.table({"x": values}), **{"batch_size": 2} | options))
