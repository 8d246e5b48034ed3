"""The loader over files, and over the datasets of other libraries."""

import os
import pickle

import arrow_device as ad
import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather as feather
import pyarrow.fs as fs
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal

IMAGES = np.arange(300 * 6, dtype="float32").reshape(300, 2, 3)
TABLE = pa.table(
    {
        "id": range(300),
        "image": ad.to_arrow(IMAGES),
        "url": [f"höhe/{i}" for i in range(300)],
        "tokens": [[i] * (i % 4) for i in range(300)],
    }
)
COLUMNS = {
    "id": "id",
    "image": "image",
    "url": ad.Output.arrow(),
    "tokens": ad.Output.padded(fill=-1, mask=False),
    "row": ad.Output.row_index(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for part in range(3):
        pq.write_table(TABLE[100 * part :][:100], folder / f"{part}.parquet", row_group_size=30)
    return folder


def ids(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def check(loader):
    """The ids, once every other output has been checked against them."""
    found = []
    for batch in loader:
        own = batch["id"].tolist()
        assert batch["row"].tolist() == own
        assert_array_equal(np.asarray(batch["image"]).reshape(-1, 2, 3), IMAGES[own])
        assert pa.array(batch["url"]).to_pylist() == [f"höhe/{i}" for i in own]
        tokens = [[it for it in row if it >= 0] for row in batch["tokens"].tolist()]
        assert tokens == [[i] * (i % 4) for i in own]
        found += own
    return found


def one_file(folder, write, name, **options):
    write(TABLE, folder / name, **options)
    return folder / name


SOURCES = {
    "folder": lambda folder, _: folder,
    "glob": lambda folder, _: f"{folder}/*.parquet",
    "list": lambda folder, _: [str(folder / "0.parquet"), *sorted(folder.iterdir())[1:]],
    "feather": lambda _, own: one_file(own, feather.write_feather, "a", chunksize=70),
    "version 1": lambda _, own: one_file(own, pq.write_table, "a", data_page_version="1.0"),
    "dataset": lambda folder, _: ds.dataset(folder),
    "memory dataset": lambda *_: ds.dataset(TABLE.to_batches(70)),
    "ParquetFile": lambda _, own: pq.ParquetFile(one_file(own, pq.write_table, "a")),
    "tables": lambda *_: [TABLE[:10], TABLE[10:20].to_batches()[0], TABLE[20:]],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_counted_source_is_shared_out_and_resumed(kind, folder, tmp_path):
    source = SOURCES[kind](folder, tmp_path)
    assert check(ad.Loader(source, batch_size=32, columns=COLUMNS)) == list(range(300))

    def loader(rank):
        options = {"shuffle": True, "window": 32, "even": True, "rank": rank, "world_size": 3}
        return ad.Loader(source, batch_size=8, columns=COLUMNS, **options)

    ranks = [check(loader(rank)) for rank in range(3)]
    assert sorted(i for own in ranks for i in own) == list(range(300))
    resumed = loader(1)
    resumed.load_state_dict(resumed.state_dict() | {"step": 5})
    assert (len(resumed), check(resumed)) == (13, ranks[1][40:])


def test_a_dataset_has_the_order_and_the_states_of_its_files(folder):
    own, other = (
        ad.Loader(it, batch_size=8, columns=["id"], shuffle=True, seed=1, window=40)
        for it in (folder, ds.dataset(folder))
    )
    other.load_state_dict(own.state_dict())
    assert ids(own) == ids(other)


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_pyarrows_codecs(codec, tmp_path):
    path = one_file(tmp_path, pq.write_table, "a", compression=codec, write_page_checksum=True)
    assert check(ad.Loader(path, batch_size=64, columns=COLUMNS)) == list(range(300))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64", "f2"])
def test_lists_keep_the_whole_range_of_their_type(dtype, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, 4800, "uint8").view(dtype).reshape(-1, 3)
    pq.write_table(pa.table({"x": ad.to_arrow(values)}), tmp_path / "a")
    (batch,) = ad.Loader(tmp_path, batch_size=len(values))
    assert np.asarray(batch["x"]).dtype == dtype
    assert np.asarray(batch["x"]).tobytes() == values.tobytes()


def test_one_large_row_group_is_shared_among_threads_in_order(tmp_path):
    table = pa.table({"id": range(200_000), "x": [[i, -i] for i in range(200_000)]})
    pq.write_table(table, tmp_path / "a")
    batches = list(ad.Loader(tmp_path, batch_size=50_000))
    assert ids(batches) == list(range(200_000))
    assert all((np.asarray(it["x"])[:, 0] == np.asarray(it["id"])).all() for it in batches)


def test_files_of_other_writers_join_in_the_first_ones_types(tmp_path):
    plain = TABLE.select(["id", "url", "tokens"])
    pq.write_table(plain[:100], tmp_path / "0.parquet")
    pl.DataFrame(plain[100:200]).select("tokens", "url", "id").write_parquet(tmp_path / "1.parquet")
    pl.DataFrame(plain[200:]).write_ipc(tmp_path / "2.arrow")
    pd.DataFrame().to_parquet(tmp_path / "3.parquet")
    columns = {name: ad.Output.arrow() for name in plain.column_names}
    loader = ad.Loader(tmp_path, batch_size=300, columns=columns, convert=torch.from_dlpack)
    (batch,) = loader
    assert pa.table({name: pa.array(it) for name, it in batch.items()}).equals(plain)


def test_batches_from_files_are_writable_and_a_tables_on_request(folder, tmp_path):
    def halve(source, **options):
        options |= {"columns": ["image"], "convert": torch.from_dlpack}
        loader = ad.Loader(source, batch_size=10, **options)
        return [next(iter(loader))["image"].div_(2).sum() for _ in range(2)]

    path = one_file(tmp_path, feather.write_feather, "a", compression="uncompressed")
    mapped = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    half = [IMAGES[:10].sum() / 2] * 2
    assert halve(folder) == halve(path) == halve(mapped, writable=True) == half


def test_a_dataset_brings_partitions_filters_and_file_systems(tmp_path):
    table = pa.table({"id": range(60), "year": [2000 + i // 20 for i in range(60)]})
    ds.write_dataset(
        table, tmp_path, format="parquet", partitioning=["year"], partitioning_flavor="hive"
    )
    inside = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    dataset = ds.dataset("", filesystem=inside, partitioning="hive")
    (batch,) = ad.Loader(dataset, batch_size=60)
    assert {name: it.tolist() for name, it in batch.items()} == table.to_pydict()
    odd = ad.Loader(dataset.filter(ds.field("id") > 49), batch_size=4, columns=["id"])
    assert ids(odd) == ids(odd) == list(range(50, 60))

    loader = ad.Loader(dataset, batch_size=4)
    next(tmp_path.glob("year=2001/*")).unlink()
    with pytest.raises(ValueError, match="year=2001") as caught:
        list(loader)
    assert isinstance(caught.value.__cause__, FileNotFoundError)


def test_a_hugging_face_dataset_gives_just_its_selection(tmp_path):
    whole = datasets.Dataset(TABLE.drop_columns("image").append_column("x", pa.array(range(300))))
    whole.save_to_disk(tmp_path, num_shards=2)
    test, other = (whole.train_test_split(0.2, seed=seed)["test"] for seed in (0, 1))
    for dataset in [test, whole, whole.select(range(5, 50)), whole.filter(lambda it: it["x"] % 2)]:
        loader = ad.Loader(dataset.with_format("torch", columns=["id", "x"]), batch_size=7)
        assert ids(loader) == ids(pickle.loads(pickle.dumps(loader))) == list(dataset["id"][:])
    assert ids(ad.Loader(tmp_path, batch_size=7, columns=["id"])) == list(range(300))

    state = ad.Loader(test, batch_size=7, columns=["id"]).state_dict()
    with pytest.raises(ValueError, match="other names"):
        ad.Loader(other, batch_size=7, columns=["id"]).load_state_dict(state)
    with pytest.raises(TypeError, match="transform"):
        ad.Loader(whole.with_transform(lambda rows: rows), batch_size=1)
    with pytest.raises(TypeError, match="'train', 'test'"):
        ad.Loader(whole.train_test_split(0.2), batch_size=1)


def test_frames_lazy_or_in_a_list():
    frame = pl.DataFrame({"id": range(100), "a": [{"b": 1}] * 100})
    broken = pl.col("id").map_batches(lambda _: 1 / 0, pl.Int64).alias("never")
    lazy = frame.lazy().filter(pl.col("id") < 90).with_columns(broken)
    loader = ad.Loader(lazy, batch_size=8, columns=["id", "a.b"])
    assert ids(loader) == ids(loader) == list(range(90))
    mixed = [frame[:40], pd.DataFrame({"id": range(40, 100), "other": [object()] * 60})]
    for source in [mixed, iter(mixed), lambda: mixed]:
        assert ids(ad.Loader(source, batch_size=8, columns=["id"])) == list(range(100))


def test_errors_name_the_file(folder, tmp_path):
    for source in [tmp_path / "none.parquet", tmp_path, f"{tmp_path}/*"]:
        with pytest.raises(FileNotFoundError, match=tmp_path.name) as caught:
            ad.Loader(source, batch_size=1)
        assert isinstance(caught.value, ValueError)
    with pytest.raises(ValueError, match="empty list"):
        ad.Loader([], batch_size=1)
    with pytest.raises(TypeError, match="only paths"):
        ad.Loader([folder, TABLE], batch_size=1)
    with pytest.raises(TypeError, match="list of paths"):
        iter(ad.Loader(folder.iterdir(), batch_size=1))
    pq.write_table(pa.table({"id": [1, None]}), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet.*null in row 1.*Output\.column\(fill="):
        list(ad.Loader([folder, tmp_path], batch_size=64, columns=["id"]))


def test_a_copy_keeps_the_files_that_were_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TABLE[:5], "b.parquet")
    loader = ad.Loader(".", batch_size=4, columns=["id"], shuffle=True, seed=3)
    pq.write_table(TABLE[5:], "a.parquet")
    os.chdir("..")
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)
    path = str(tmp_path / "b.parquet")
    shown = f"Loader({path!r}, batch_size=4, shuffle=True, seed=3, columns=['id'], 2 batches)"
    assert (repr(loader), loader.batch_size) == (shown, 4)


@pytest.mark.parametrize("source", ["folder", "ds.dataset(folder)"])
def test_the_interpreter_ends_and_forks_while_files_are_decoded(source, folder, python):
    code = f"""
        import arrow_device as ad, os, pyarrow.dataset as ds, signal
        folder = {str(folder)!r}
        loader = ad.Loader({source}, batch_size=1, window=2, columns=["id"], shuffle=True)
        for _ in range(20):
            epoch = iter(loader)
            next(epoch)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(sum(1 for _ in ad.Loader(folder, batch_size=9, columns=["id"])) != 34)
            assert os.waitpid(child, 0)[1] == 0
        epoch = iter(loader)
        print(len(next(epoch)["id"]))
    """
    assert python(code) == "1"


def test_every_rank_and_a_resumed_run_take_their_shape_from_the_first_rows(tmp_path):
    pq.write_table(pa.table({"x": [[1.0, 2.0]] * 100 + [None] * 100}), tmp_path / "a", 20)
    options = {"batch_size": 10, "window": 20, "columns": {"x": ad.Output.column(fill=0)}}
    resumed = ad.Loader(tmp_path, **options)
    resumed.load_state_dict(resumed.state_dict() | {"step": 12})
    for loader in [resumed, ad.Loader(tmp_path, rank=1, world_size=2, **options)]:
        assert {batch["x"].shape for batch in loader} == {(10, 2)}
    pq.write_table(pa.table({"x": [[1.0, 2.0, 3.0]] * 200}), tmp_path / "b")
    with pytest.raises(ValueError, match=r'/b".*ragged'):
        list(ad.Loader(tmp_path, rank=1, world_size=2, **options))


def test_categoricals_of_pandas(tmp_path):
    sizes = {"a": 100, "b": 10_000}
    for name, size in sizes.items():
        words, flags = [f"{name}{i}" for i in range(size)], [True, False] * (size // 2)
        pd.DataFrame({"word": words, "flag": flags}, dtype="category").to_parquet(tmp_path / name)
    loader = ad.Loader(tmp_path, batch_size=256, columns={"word": ad.Output.arrow(), "y": "flag"})
    words = [pa.array(batch["word"]) for batch in loader]
    assert pa.chunked_array(words).to_pylist() == [
        f"{name}{i}" for name, size in sizes.items() for i in range(size)
    ]
    assert max(len(it.dictionary) for it in words) == 256
    assert next(iter(loader))["y"].tolist() == [True, False] * 128


def test_what_would_be_misread_is_refused_or_passed_over(tmp_path):
    query = "select interval '14 months 3 days' as span, 1 as id"
    duckdb.sql(query).write_parquet(str(tmp_path / "a"))
    with pytest.raises(TypeError, match="months"):
        ad.Loader(tmp_path, batch_size=1, columns={"span": ad.Output.arrow()})
    assert ids(ad.Loader(tmp_path, batch_size=1, columns=["id"])) == [1]

    datasets.Dataset(TABLE.select(["id"])).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: row)
    assert any((tmp_path / "saved").glob("cache-*"))
    assert ids(ad.Loader(tmp_path / "saved", batch_size=64)) == list(range(300))


@pytest.mark.parametrize(
    "source",
    ["'a.feather'", "ds.dataset('a.parquet')", "pq.ParquetFile('a.parquet')", "'s.parquet'"],
)
def test_lanes_do_not_multiply_what_is_held(source, python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pa.table({"x": ad.to_arrow(np.random.default_rng(0).random((20_000, 256), "float32"))})
    feather.write_feather(table, "a.feather", compression="lz4")
    pq.write_table(table, "a.parquet")
    repeated = pa.DictionaryArray.from_arrays(np.zeros(20_000, "int32"), ["x" * 40_000])
    pq.write_table(pa.table({"x": repeated}), "s.parquet", store_schema=False)
    code = f"""
        import arrow_device as ad, pyarrow.dataset as ds, pyarrow.parquet as pq, re
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before, options = peak(), {{"columns": {{"x": ad.Output.arrow()}}, "shuffle": True}}
        loader = ad.Loader({source}, batch_size=64, window=64, splits=8, **options)
        print(sum(len(batch["x"]) for batch in loader), (peak() - before) >> 10)
    """
    rows, megabytes = map(int, python(code).split())
    assert rows == 20_000 and megabytes < 300
