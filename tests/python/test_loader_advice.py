"""The advice of a loader's errors and warnings works."""

import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import arrow_device as ad
import datasets
import duckdb
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from arrow_device import Output
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, ALL = pc.field("x"), [0, 1, 2, 3]
TABLE = pa.table({"x": ALL})
LISTS = pa.table({"x": [[1], [2, 3]]})
ARROW = {"columns": {"x": Output.arrow()}}


def make(source, **options):
    return ad.Loader(source, **{"batch_size": 2} | options)


def rows(batches):
    parts = [batch["x"] for batch in batches]
    lists = [pa.array(it).to_pylist() if isinstance(it, ad.Array) else it.tolist() for it in parts]
    return [row for own in lists for row in own]


def read(source, **options):
    return rows(make(source, **options))


def refuses(advice, call, *arguments, **options):
    with pytest.raises(Exception, match=advice):
        call(*arguments, **options)


def table(values, kind=None):
    return pa.table({"x": pa.array(values, kind)})


def stream(*tables):
    return lambda: iter(tables or [TABLE])


def output(kind="column", *arguments, **options):
    return {"columns": {"x": getattr(Output, kind)(*arguments, **options)}}


@pytest.fixture
def path(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def test_sources(path):
    for wrong, advice, sources in [
        (7, "give a path, a table, a dataset, an Arrow stream", [path, TABLE, ds.dataset(path)]),
        (7, "RecordBatchReader, or a function", [TABLE.to_reader(), TABLE.to_reader]),
        ([], "give at least one file, table or batch", [[path], [TABLE], TABLE.to_batches()]),
        (iter([path]), "yield record batches.*list of paths", [iter(TABLE.to_batches()), [path]]),
    ]:
        refuses(advice, read, wrong)
        assert all(read(it) == ALL for it in sources)
    refuses("pass `rows`", len, make(stream()))
    assert len(make(stream(), rows=4)) == 2
    for option, advice, changes in [
        ({"memory": "1GB"}, "give files, or a `window`", {"memory": None, "window": 2}),
        ({"splits": 1}, "give files or a table, or leave `splits` out", {"splits": None}),
        ({"even": True}, "state its `rows`, or give files", {"rows": 4}),
        ({"even": True, "rows": 5}, "needs the exact number", {"rows": 4}),
    ]:
        refuses(advice, read, stream(), **option)
        assert read(stream(), **option | changes) == read(path, **option) == ALL


def test_hugging_face():
    whole = datasets.Dataset(TABLE)
    splits = datasets.DatasetDict(train=whole)
    refuses(r"give one of \['train'\]", read, splits)
    changed = whole.with_transform(negate := lambda batch: {"x": [-it for it in batch["x"]]})
    assert read(splits["train"]) == read(changed.with_format(None)) == ALL
    assert read(changed.with_format(None).map(negate, batched=True)) == [0, -1, -2, -3]
    refuses(r"drop it with `with_format\(None\)`, and then apply it with `map`", read, changed)


def test_a_saved_dataset_that_has_lost_a_file(tmp_path):
    (whole := datasets.Dataset(TABLE)).save_to_disk(tmp_path, num_shards=2)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    refuses("save the dataset again", read, tmp_path)
    whole.save_to_disk(tmp_path)
    assert read(tmp_path) == ALL


def test_options(path):
    refuses('give a size such as "512MiB" or "2GB", or an int', read, path, memory="lots")
    assert all(read(path, memory=it) == ALL for it in ["512MiB", "2GB", 1 << 30])
    refuses('give "error" or "null"', read, path, missing="skip")
    assert read(path, missing="error") == read(path, missing="null") == ALL
    for wrong, advice, right in [
        ({"batch_size": 1, "world_size": 3}, "`batch_size` of at least 2", {"batch_size": 2}),
        ({"world_size": 5}, "fewer ranks", {"world_size": 4}),
    ]:
        refuses(f"set `drop_last`, or use.*{advice}", read, path, even=True, **wrong)
        for options in [wrong | right, wrong | {"drop_last": True}]:
            ranks = range(options["world_size"])
            assert len({len(list(make(path, even=True, rank=it, **options))) for it in ranks}) == 1
    columns = {"x": Output.padded("tokens"), "id": "id"}
    source = pa.table({"tokens": [[1], [2, 2], [1], [2, 2]], "id": ALL})
    options = {"columns": columns, "shuffle": True}
    refuses("a padded or ragged output, or its column", read, source, bucket_by="id", **options)
    for name in ["x", "tokens"]:
        assert sorted(read(source, bucket_by=name, **options)) == [[1], [1], [2, 2], [2, 2]]


def test_outputs():
    refuses("with Output.column, padded, ragged, matrix", Output)
    refuses("make it a dict", read, TABLE, columns=[Output.column()])
    assert read(TABLE, **output()) == ALL
    refuses(r"Output.padded\(\)}, or Output.ragged\(\)", read, LISTS)
    assert read(LISTS, **output("padded")) == [[1, 0], [2, 3]]
    assert read(LISTS, **output("ragged")) == [1, 2, 3]
    structs = table([{"a": 1, "b": 2}])
    refuses("for several, use `matrix`", Output.column, ["x.a", "x.b"])
    refuses("`Output.matrix` for several", read, structs, columns={"x": ["x.a", "x.b"]})
    refuses('name one as "a.b".*a matrix output', read, structs)
    assert read(structs, **output("matrix", ["x.a", "x.b"])) == [[1, 2]]
    assert read(structs, columns={"x": "x.b"}) == [2]
    refuses(r"Output.column\(fill=", read, table([1, None]))
    assert read(table([1, None]), **output(fill=7)) == [1, 7]
    refuses(r"Output.column\(dtype=", read, table([300]), **output(dtype="int8"))
    assert read(table([300]), **output(dtype="int16")) == [300]
    refuses("rename one", read, LISTS, columns={"x": Output.padded(), "x_mask": Output.arrow("x")})
    assert read(LISTS, columns={"x": Output.padded(), "y": Output.arrow("x")}) == [[1, 0], [2, 3]]


def ordered(*values):
    return pa.table({"x": pa.DictionaryArray.from_arrays([0], values, ordered=True)})


def coded(values, keys):
    return table(values).cast(pa.schema({"x": pa.dictionary(keys, pa.string())}))


def test_batches_that_differ():
    def check(advice, wrong, right, expected, **options):
        refuses(advice, read, stream(*wrong), **options)
        assert read(stream(*right), **options) == expected

    one, seconds, nulls = table([1]), table([1], pa.timestamp("s")), table([None])
    later, pair = table([2000], pa.timestamp("ms")), table([[1, 2]], pa.list_(pa.int64(), 2))
    check("one unit first", [seconds, later], [seconds, later.cast(seconds.schema)], [1, 2])
    check("one type first, or read them apart", [one, pair], [pair], [[1, 2]])
    text, short = table(["a"]), table([[3]])
    check("to one type first", [text, one], [text, one.cast(text.schema)], ["a", "1"], **ARROW)
    plain = pair.cast(short.schema)
    check("fixed size 2; convert them", [pair, short], [plain, short], [[1, 2], [3]], **ARROW)
    wrong = [ordered("a", "b"), ordered("b", "a")]
    check("the same dictionary", wrong, wrong[:1] * 2, ["a", "a"], **ARROW)
    check("make it unordered", wrong, [coded([it], pa.int64()) for it in "ab"], ["a", "b"], **ARROW)
    ragged = output("ragged", fill=0)
    check("cast it to a list type", [nulls], [nulls.cast(short.schema)], [], **ragged)
    assert read(stream(nulls, short), **ragged) == [3]
    tensors = pa.table({"x": ad.from_ragged(np.arange(2), [0, 2], [[1, 2]])})
    typed = [tensors[:0], nulls, tensors]
    check("give the first batch or file their type", typed[1:], typed, [0, 1], **ragged)

    mixed = stream(one, table([1.5]))
    refuses("give a `dtype` to read both as one", read, mixed)
    assert read(mixed, **output(dtype=float)) == [1, 1.5]
    late = stream(nulls, nulls, nulls, one)
    advice = "state its `dtype` and `shape`, or raise the `window`"
    refuses(advice, read, late, window=2, **output(fill=0))
    stated = output(fill=0, dtype="int64", shape=())
    assert read(late, window=2, **stated) == read(late, window=4, **output(fill=0)) == [0, 0, 0, 1]
    lacking = stream(pa.table({"x": [1], "y": [2]}), pa.table({"y": [3]}))
    for options in [{}, output(fill=0)]:
        refuses('one schema.*pass `missing="null"`', read, lacking, **options)
    assert read(lacking, missing="null", **output(fill=0)) == [1, 0]
    both = pa.table({"x": [2], "y": [3]})
    for options in [{}, {"missing": "null"}]:
        refuses('"y".*add it there, or choose the columns', read, stream(one, both), **options)
        assert read(stream(one, both), columns=["x"], **options) == [1, 2]
        assert read(stream(both, both), **options) == [2, 2]

    words = [str(it) for it in range(200)]
    narrow, wide = (
        [coded(it, keys) for it in (words[:100], words[100:])] for keys in ("int8", "int16")
    )
    refuses("smaller `batch_size`.*wider keys", read, narrow, batch_size=200, **ARROW)
    assert read(narrow, batch_size=50, **ARROW) == read(wide, batch_size=200, **ARROW) == words


def test_a_later_file_or_table_with_another_column(tmp_path):
    tables = [pa.table({"x": [1]}), pa.table({"x": [2], "y": [3]})]
    for index, table in enumerate(tables):
        pq.write_table(table, tmp_path / f"{index}.parquet")
    for source in [tables, tmp_path]:
        refuses('"y".*choose the columns.*`missing="null"`', read, source)
        assert read(source, columns=["x"]) == [1, 2]
        (batch,) = make(source, missing="null", columns={"y": Output.column(fill=0)})
        assert batch["y"].tolist() == [0, 3]


def test_filters(path):
    advice = r'such as `pyarrow.compute.field\("day"\) >= "2026-01-01"`'
    refuses(advice, read, path, filter="day >= '2026-01-01'")
    days = path.with_name("days.parquet")
    pq.write_table(TABLE.append_column("day", [["2025-12-31", "2026-01-01"] * 2]), days)
    assert read(days, columns=["x"], filter=pc.field("day") >= "2026-01-01") == [1, 3]
    refuses("compare its value with another", read, path, filter=X + 1)
    assert read(path, filter=X + 1 == 2) == [1]
    for source in [TABLE, stream()]:
        refuses("filter a table or a stream before you give it", read, source, filter=X > 1)
    assert read(TABLE.filter(X > 1)) == read(stream(TABLE.filter(X > 1))) == [2, 3]

    dataset = ds.dataset(path)
    with pytest.warns(match="give the dataset without it, and pass the expression as `filter=`"):
        make(dataset.filter(X > 1), shuffle=True)
    assert sorted(read(dataset, filter=X > 1, shuffle=True)) == [2, 3]
    assert read(dataset, filter=(X > 1) & (X < 3)) == [2]
    refuses("pass both as one `filter`", read, dataset.filter(X > 1), filter=X < 3)


def test_filesystems(path, monkeypatch):
    memory, local = fsspec.filesystem("memory"), pa.fs.LocalFileSystem()
    urls = [f"memory://{path.parent.name}-{it}/a.parquet" for it in "ab"]
    memory.pipe(dict.fromkeys(urls, path.read_bytes()))
    refuses("give one `filesystem` that has them all", read, urls)
    assert read(urls, filesystem=memory) == ALL * 2
    refuses("give pyarrow's or fsspec's", read, path, filesystem="file")
    assert read(path, filesystem=local) == read(path, filesystem=fsspec.filesystem("file")) == ALL
    refuses("give it to whatever reads this source", read, ds.dataset(path), filesystem=local)
    assert read(ds.dataset(path, filesystem=local)) == ALL
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fsspec", None)
        refuses("needs fsspec; install it, or pass `filesystem`", read, urls[0])
        assert read(f"memory://{path}", filesystem=local) == ALL
    assert read(urls[0]) == ALL
    memory.rm(urls)


@pytest.mark.parametrize("options", [{}, {"filter": X >= 0}])
def test_a_file_that_has_changed(path, options):
    loader = make(path, **options)
    pq.write_table(TABLE[:3], path)
    refuses("make the loader again", rows, loader)
    assert read(path, **options) == ALL[:3]
    if not options:
        refuses("restore it", rows, loader)
        pq.write_table(TABLE, path)
        assert rows(loader) == ALL


def test_files_that_cannot_be_read(path):
    (other := path.with_name("b.parquet")).write_bytes(path.read_bytes()[:-9])
    refuses("write it again, or leave it out", read, [path, other])
    pq.write_table(TABLE, other)
    assert read([path, other]) == read([path]) * 2

    span = "interval '14 months'"
    duckdb.sql(f"select {span} as x").write_parquet(str(other))
    refuses("write it as numbers or text", read, other, **ARROW)
    duckdb.sql(f"select {span}::text as x").write_parquet(str(other))
    assert read(other, **ARROW) == ["1 year 2 months"]

    reading, writing = os.pipe()
    with open(writing, "wb") as file, pa.ipc.new_stream(file, TABLE.schema) as writer:
        writer.write(TABLE)
    with open(reading, "rb") as file:
        refuses("read it as a stream", read, f"/dev/fd/{reading}")
        assert read(pa.ipc.open_stream(file)) == ALL


def test_a_table_formats_own_list_of_files(path):
    pq.write_table(TABLE, path.with_name("old.parquet"))
    path.with_name("_committed_1").write_text('{"added":["a.parquet"],"removed":["old.parquet"]}')
    refuses("list the files that its `_committed` files add and do not remove", read, path.parent)
    assert read([path]) == ALL


@pytest.mark.parametrize(
    ("saved", "other", "advice"),
    [
        ({}, {"filter": X > 0}, "saved without `filter`; leave that out, or start a new epoch"),
        ({}, {"memory": "1GB"}, "saved without `memory`; leave that out"),
        ({"filter": X > 0}, {}, "saved with `filter`; give the loader that too"),
        ({"memory": "1GB"}, {}, "saved with `memory`; give the loader that too"),
        ({"filter": X > 0}, {"filter": X < 3}, "other rows; give the loader the same"),
        ({"shuffle": True, "seed": 1}, {}, "`shuffle`.*give the loader the same"),
        ({"splits": 2}, {}, "give `splits` as 2"),
        ({}, {"batch_size": 1}, "give a `batch_size` of 2 divided by the `world_size`"),
    ],
)
def test_a_state_names_the_option_that_it_needs(path, saved, other, advice):
    first, resumed = make(path, **saved), make(path, **saved)
    next(epoch := iter(first))
    refuses(advice, make(path, **other).load_state_dict, first.state_dict())
    resumed.load_state_dict(first.state_dict())
    assert rows(resumed) == rows(epoch) != []


def test_a_state_needs_its_data(path):
    def resume(source, state):
        (loader := make(source)).load_state_dict(state)
        return rows(loader)

    for source, other in [(path, TABLE), (TABLE, TABLE[:3]), (stream(), stream(TABLE[:0]))]:
        next(iter(first := make(source)))
        refuses("resume on the data that it was taken from", resume, other, first.state_dict())
        assert resume(source, first.state_dict()) == ALL[2:]
    refuses("give what `state_dict` returned", resume, source, str(first.state_dict()))
    refuses("load one as it was saved", resume, source, {"loader": first.state_dict()})


def test_a_lower_window_keeps_large_rows_within_the_memory():
    texts = ["a"] * 30_000 + [f"{it:02000}" for it in range(10_000)]
    source = ds.InMemoryDataset(table(texts).to_batches(1000))
    options = {"batch_size": 100, "shuffle": True, "seed": 0, "memory": "4MiB"} | ARROW
    with pytest.warns(match="lower the `window`"):
        read(source, **options)
    assert sorted(read(source, window=200, **options)) == sorted(texts)


def test_a_second_thread_takes_turns_or_its_own_rank():
    entered, done, lock = threading.Event(), threading.Event(), threading.Lock()

    def batches():
        yield TABLE[:1]
        entered.set()
        done.wait(60)
        yield TABLE[1:]

    def in_turn(epoch):
        with lock:
            return next(epoch)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(in_turn, epoch := iter(make(batches, prefetch=0)))
        entered.wait(60)
        refuses("take turns under a lock, or .* its own `rank`", next, epoch)
        second = pool.submit(in_turn, epoch)
        done.set()
        assert rows([first.result(), second.result()]) == ALL
        low, high = pool.map(lambda it: read(TABLE, rank=it, world_size=2), [0, 1])
        assert low + high == ALL


def test_a_forked_process(python):
    with warnings.catch_warnings(action="ignore"):
        loader = make(duckdb.from_arrow(TABLE))
        workers = DataLoader(loader, None, num_workers=1, multiprocessing_context="fork")
        refuses("`num_workers=0` does, or give files or a table", rows, workers)
    assert rows(DataLoader(loader, None, num_workers=0)) == ALL
    printed = python("""
        import os, arrow_device as ad, pyarrow as pa
        loader = ad.Loader(pa.table({"x": range(4)}), batch_size=1)
        next(epoch := iter(loader))
        if os.fork() == 0:
            try:
                next(epoch)
            except RuntimeError as error:
                print(error, [int(it["x"][0]) for it in loader], flush=True)
            os._exit(0)
        os.wait()
    """)
    assert printed.endswith("iterate over the loader again [0, 1, 2, 3]")
