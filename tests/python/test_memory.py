"""The loader's `memory` and `bucket_by`, and rows that go from pages straight to their batches."""

import pickle
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import arrow_device as ad
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

rng = np.random.default_rng(0)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(lists):
    return sorted(it for own in lists for it in own)


def classes_in_a_batch(source, **options):
    loader = ad.Loader(source, batch_size=256, shuffle=True, seed=0, **options)
    labels = (np.asarray(batch["label"]) for batch in loader)
    return np.array([len(np.unique(it)) for it in labels if len(it) == 256])


@pytest.mark.parametrize("files", [1, 100])
def test_a_source_that_is_sorted_by_label_is_mixed(tmp_path, files):
    rows = 5_000_000
    columns = {f"x{it}": rng.random(rows, "float32") for it in range(8)}
    table = pa.table(columns | {"label": np.arange(rows) // (rows // 100)})
    for file in range(files):
        pq.write_table(table.slice(file * rows // files, rows // files), tmp_path / f"{file}.pq")
    paths = sorted(tmp_path.iterdir())
    outputs = {"x": ad.Output.matrix(list(columns)), "label": "label"}
    assert classes_in_a_batch(paths, columns=outputs).mean() < 10
    assert classes_in_a_batch(paths, columns=outputs, memory="128MiB").min() >= 40
    assert 92 < classes_in_a_batch(paths, columns=outputs, memory="1GiB").mean() < 93


GROWTH = """
import arrow_device as ad, re, sys
def size(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before, options = size("VmRSS"), eval(sys.argv[1])
for _ in ad.Loader(sys.argv[2:], **options):
    pass
print(size("VmHWM") - before)
"""


def growth(paths, **options):
    return int(subprocess.check_output([sys.executable, "-c", GROWTH, repr(options), *paths]))


def write_rows(path, kind):
    def lists(rows, size):
        return {"x": pa.FixedSizeListArray.from_arrays(rng.random(rows * size, "float32"), size)}

    columns = {
        "narrow": lambda: {"x": rng.random(5_000_000), "y": rng.integers(0, 9, 5_000_000)},
        "wide": lambda: {f"x{it}": rng.random(40_000, "float32") for it in range(300)},
        "embeddings": lambda: lists(50_000, 400),
        "images": lambda: lists(128, 1 << 18),
    }
    groups = {"wide": 10_000, "images": 8}
    pq.write_table(pa.table(columns[kind]()), path, row_group_size=groups.get(kind))
    return path


linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux
@pytest.mark.parametrize("kind", ["narrow", "wide", "embeddings", "images"])
def test_the_process_stays_within_its_memory(tmp_path, kind):
    path = write_rows(tmp_path / "a.parquet", kind)
    for copies in [1, 10]:
        options = {"batch_size": 4 if kind == "images" else 512, "shuffle": True}
        assert growth([path] * copies, memory="128MiB", **options) <= 1.25 * 128 + 40


@linux
def test_large_rows_are_bounded_in_order_and_warned_of_when_shuffled(tmp_path):
    path = write_rows(tmp_path / "a.parquet", "images")
    assert growth([path] * 10, batch_size=4) < 400
    with pytest.warns(match="set `memory`"):
        ad.Loader([path] * 30, batch_size=4, shuffle=True)
    with warnings.catch_warnings(action="error"):
        assert len(ad.Loader([path] * 30, batch_size=4, shuffle=True, memory="128MiB")) == 960


def test_too_little_memory_names_what_serves(tmp_path):
    path = write_rows(tmp_path / "a.parquet", "wide")
    with pytest.raises(ValueError, match=r"at least \d+MiB") as refusal:
        ad.Loader(path, batch_size=4096, shuffle=True, memory="1MB")
    loader = ad.Loader(path, batch_size=4096, shuffle=True, memory=str(refusal.value).split()[-1])
    assert sum(len(batch["x0"]) for batch in loader) == 40_000
    with pytest.raises(ValueError, match="512MiB"):
        ad.Loader(path, batch_size=1, memory="lots")


def test_rows_that_outgrow_the_estimate_warn_once(tmp_path):
    texts = pa.array(["a"] * 30_000 + [f"{it:02000}" for it in range(10_000)])
    table = pa.table({"x": texts}).to_batches(1000)
    options = {"batch_size": 100, "columns": {"x": ad.Output.arrow()}, "memory": "4MiB"}
    loader = ad.Loader(ds.InMemoryDataset(table), shuffle=True, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [sum(len(batch["x"]) for batch in loader) for _ in range(2)] == [40_000] * 2
    assert ["more than its `memory`" in str(it.message) for it in caught] == [True]


def write_tokens(folder, rows=20_000):
    lengths = np.random.default_rng(0).lognormal(4, 1, rows).astype(int) + 1
    offsets = np.concatenate([[0], lengths.cumsum()]).astype("int32")
    tokens = pa.ListArray.from_arrays(offsets, np.repeat(np.arange(rows, dtype="int32"), lengths))
    table = pa.table({"tokens": tokens, "id": np.arange(rows)})
    pq.write_table(table, folder / "a.parquet", row_group_size=3000)
    return table


PADDED = {"tokens": ad.Output.padded(mask="mask"), "id": "id"}


@pytest.mark.parametrize("kind", ["files", "table", "stream"])
def test_buckets_need_little_padding(tmp_path, kind):
    table = write_tokens(tmp_path, 130_000)
    source = {"files": tmp_path, "table": table, "stream": lambda: table.to_reader(999)}[kind]
    options = {"batch_size": 64, "shuffle": True, "columns": PADDED, "convert": np.from_dlpack}
    batches = list(ad.Loader(source, bucket_by="tokens", **options))
    assert sum(it["mask"].sum() for it in batches) > 0.9 * sum(it["mask"].size for it in batches)
    assert joined(ids(batches)) == list(range(len(table)))
    assert all((it["tokens"][:, 0] == it["id"]).all() for it in batches)
    widths = [it["mask"].shape[1] for it in batches]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3
    with pytest.raises(ValueError, match="padded or ragged"):
        ad.Loader(source, bucket_by="id", **options)


@pytest.mark.parametrize(
    "new",
    [{"bucket_by": "tokens"}, {"memory": "12MiB"}, {"bucket_by": "tokens", "memory": "12MiB"}],
)
def test_ranks_stay_even_and_resume_at_another_world_size(tmp_path, new):
    write_tokens(tmp_path, 20_011)

    def ranks(count, **changed):
        options = {"shuffle": True, "columns": PADDED, "even": True, "splits": 4, "window": 1500}
        options |= {"batch_size": 128 // count, "world_size": count} | new | changed
        return [ad.Loader(tmp_path, rank=rank, **options) for rank in range(count)]

    def steps(loaders):
        return [joined(step) for step in zip(*map(ids, loaders), strict=True)]

    whole = steps(ranks(4))
    assert joined(whole) == list(range(20_011))
    batches = iter(first := ranks(4)[1])
    for _ in range(70):
        next(batches)
    state = first.state_dict()
    assert state["format"] == 2
    # The state's choice wins over another budget.
    resumed = ranks(2, **{"memory": "1GiB"} if "memory" in new else {})
    for loader in resumed:
        loader.load_state_dict(state)
    assert steps([pickle.loads(pickle.dumps(it)) for it in resumed]) == whole[70:]
    assert steps(resumed) == whole[70:]
    plain = ranks(4, bucket_by=None, memory=None)[0]
    assert plain.state_dict()["format"] == 1
    for loader, other in [(plain, state), (first, plain.state_dict())]:
        with pytest.raises(ValueError, match="|".join(f"`{it}`" for it in new)):
            loader.load_state_dict(other)


def test_ranks_get_batches_of_like_length(tmp_path):
    write_tokens(tmp_path)
    options = {"batch_size": 64, "shuffle": True, "columns": PADDED, "even": True, "world_size": 2}
    loaders = [ad.Loader(tmp_path, rank=it, bucket_by="tokens", **options) for it in range(2)]
    widths = [[batch["mask"].shape[1] for batch in loader] for loader in loaders]
    assert np.median(abs(np.log(np.divide(*widths)))) < 0.05


def test_many_splits_need_few_descriptors(tmp_path):
    for file in range(400):
        pq.write_table(pa.table({"id": range(50 * file, 50 * file + 50)}), tmp_path / f"{file}.pq")
    script = """
import arrow_device as ad, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
loader = ad.Loader(sys.argv[1:], batch_size=40, splits=40, window=20, shuffle=True)
assert sorted(it for batch in loader for it in batch["id"].tolist()) == list(range(20_000))
"""
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("shuffle", [False, True])
def test_placed_rows_are_those_of_a_table(tmp_path, shuffle):
    written = runpy.run_path(Path(__file__).parents[1] / "files/written/write.py")
    written["write"](tmp_path, table := written["table"](30_000), 20_000)
    outputs = {
        "matrix": ad.Output.matrix(table.column_names[:7], dtype="float64", fill=-1),
        "narrow": ad.Output.matrix(["int8", "uint16"], fill=0),
        "lists": ad.Output.padded(length=300, fill=7),
        "fixed": ad.Output.column(fill=0),
        "required": ad.Output.column(dtype="float32"),
        "row": ad.Output.row_index(),
    }
    (expected,) = ad.Loader(table, batch_size=len(table), columns=outputs, convert=np.from_dlpack)
    for path in tmp_path.iterdir():
        options = {"batch_size": 1000, "window": 7000, "shuffle": shuffle, "columns": outputs}
        batches = list(ad.Loader(path, convert=np.from_dlpack, **options))
        order = np.concatenate([batch["row"] for batch in batches]).argsort()
        for name, values in expected.items():
            found = np.concatenate([batch[name] for batch in batches])
            assert_array_equal(found[order], values, strict=True, err_msg=f"{path.name} {name}")


def test_a_bad_value_is_reported_at_its_batch(tmp_path):
    values = np.arange(10_000)
    values[7500] = 1 << 40
    pq.write_table(pa.table({"id": values}), tmp_path / "a.parquet")
    found = []
    with pytest.raises(ValueError, match="7500"):
        for batch in ad.Loader(
            tmp_path, batch_size=100, window=2000, columns={"id": ad.Output.column(dtype="int32")}
        ):
            found += batch["id"].tolist()
    assert found == list(range(7500))


def test_a_small_batch_has_a_small_pickle():
    texts = pa.array([f"a text that is not inlined {it}" for it in range(200_000)])
    for source in [pl.DataFrame({"x": texts}), pa.table({"x": texts.dictionary_encode()})]:
        batch = next(iter(ad.Loader(source, batch_size=8, columns={"x": ad.Output.arrow()})))
        stored = pickle.dumps(batch["x"])
        assert len(stored) < 1500
        assert pa.array(pickle.loads(stored)).to_pylist() == texts[:8].to_pylist()
    whole = ad.to_device(texts.dictionary_encode()[::-1], "cpu")
    assert pa.array(pickle.loads(pickle.dumps(whole))).indices == pa.array(whole).indices


def test_a_window_of_no_rows_has_a_state(tmp_path):
    pq.write_table(pa.table({"id": range(9)}), tmp_path / "a.parquet")
    loader = ad.Loader(tmp_path, batch_size=4, window=0, memory="1GiB")
    loader.load_state_dict(loader.state_dict())
    assert joined(ids(loader)) == list(range(9))


def test_lists_whose_levels_end_early_are_an_error_for_a_later_rank(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": [["a"]] * 60}), path, compression=None, data_page_version="1.0")
    # The length of the levels, and a run of 60 zeros, which becomes one of 5.
    data = path.read_bytes()
    assert data.count(b"\2\0\0\0\x78\0") == 1
    path.write_bytes(data.replace(b"\2\0\0\0\x78\0", b"\2\0\0\0\x0a\0"))
    options = {"batch_size": 5, "rank": 1, "world_size": 3, "columns": {"x": ad.Output.arrow()}}
    with pytest.raises(ValueError, match="levels end early"):
        list(ad.Loader(path, **options))
