"""Partitions and filters beside `pyarrow.dataset`, and ragged outputs."""

import datetime
import functools
import operator
import pickle
import random
import runpy
from pathlib import Path
from urllib.parse import quote

import arrow_device as ad
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

DAYS = ["2026-01-01", "2026-01-02", "a b/c=%é", None]
F = pc.field
TESTS = [
    F("day") >= "2026-01-02",
    F("day").is_null(),
    F("shard").isin([0, -3]),
    F("shard") > 0,
    F("id") < 150,
    pc.bit_wise_and(F("id"), 3) == 0,
    F("score") > 0.3,
    ~(F("score") < 0.9),
    F("inner", "word") != "1",
    F("id") < F("shard") * 20,
    pc.scalar(True),
    pc.scalar(False),
]


def write_folder(root, rng):
    """Every key has a value somewhere, since pyarrow cannot type one that is always null."""
    first, suffix = 0, rng.choice(["parquet", "parquet", "arrow"])
    for index in range(rng.randint(1, 8)):
        day = rng.choice(DAYS[: 4 if index else 3])
        day = "__HIVE_DEFAULT_PARTITION__" if day is None else quote(day, safe="")
        folder = root / f"day={day}" / f"shard={rng.choice([0, 7, -3, 12])}"
        folder.mkdir(parents=True, exist_ok=True)
        ids = range(first, first := first + rng.choice([0, 1, 40, 130]))
        table = pa.table(
            {
                "id": pa.array(ids, pa.int64()),
                "score": pa.array(
                    [rng.choice([None, rng.random(), 0.5]) for _ in ids], pa.float64()
                ),
                "inner": pa.array(
                    [{"word": str(it % 3)} for it in ids], pa.struct({"word": pa.string()})
                ),
                "tokens": pa.array([[it] * (it % 3) for it in ids], pa.list_(pa.int32())),
            }
        )
        size, path = rng.choice([9, 70, 1000]), folder / f"{index}.{suffix}"
        if suffix == "arrow":
            pa.feather.write_feather(
                table, path, rng.choice(["uncompressed", "lz4"]), chunksize=size
            )
        else:
            pq.write_table(
                table,
                path,
                size,
                write_page_index=rng.random() < 0.5,
                max_rows_per_page=4,
            )
    return ds.dataset(root, format=suffix, partitioning="hive")


COLUMNS = {
    "id": "id",
    "day": ad.Output.arrow(),
    "shard": "shard",
    "tokens": ad.Output.ragged(),
    "row": ad.Output.row_index(),
}


def rows_of(batch):
    borders, tokens = batch["tokens_offsets"].tolist(), batch["tokens"].tolist()
    lists = [tokens[borders[it] : borders[it + 1]] for it in range(len(borders) - 1)]
    days = pa.array(batch["day"]).to_pylist()
    return list(
        zip(
            batch["row"].tolist(),
            batch["id"].tolist(),
            days,
            batch["shard"].tolist(),
            lists,
            strict=True,
        )
    )


@pytest.mark.filterwarnings("ignore:some ranks")
@pytest.mark.parametrize("seed", range(120))
def test_partitions_and_filters_agree_with_pyarrow(tmp_path, seed):
    rng = random.Random(seed)
    dataset = write_folder(tmp_path, rng)
    expression = functools.reduce(
        rng.choice([operator.and_, operator.or_]), rng.sample(TESTS, rng.randint(1, 3))
    )
    expression = None if seed % 10 == 0 else expression
    table = dataset.to_table(["id", "day", "shard", "tokens"], expression)
    expected = [(row, *it.values()) for row, it in enumerate(table.to_pylist())]
    source, filesystem = rng.choice(
        [
            (tmp_path, None),
            (tmp_path, pa.fs.LocalFileSystem()),
            (tmp_path, fsspec.filesystem("file")),
            (dataset, None),
        ]
    )
    world, found = rng.randint(1, 4), []
    options = {
        "batch_size": rng.choice([1, 6, 50]),
        "shuffle": rng.random() < 0.7,
        "window": rng.choice([10, 1000]),
        "prefetch": rng.choice([0, 2]),
        "seed": seed,
        "world_size": world,
    }
    for rank in range(world):
        make = functools.partial(
            ad.Loader,
            source,
            filesystem=filesystem,
            filter=expression,
            columns=COLUMNS,
            rank=rank,
            **options,
        )
        whole, loader = [rows_of(it) for it in make()], make()
        assert len(loader) == len(whole)
        found += [row for batch in whole for row in batch]
        if len(whole) > 1:
            stop, epoch = rng.randrange(1, len(whole)), iter(loader)
            assert [rows_of(next(epoch)) for _ in range(stop)] == whole[:stop]
            resumed = make()
            resumed.load_state_dict(loader.state_dict())
            assert [rows_of(it) for it in pickle.loads(pickle.dumps(resumed))] == whole[stop:]
    assert (sorted(found) if options["shuffle"] else found) == expected


def write(root, **parts):
    for name, table in parts.items():
        (root / name).mkdir()
        pq.write_table(pa.table(table), root / name / "0.parquet", row_group_size=5)


def values(source, name, **options):
    loader = ad.Loader(source, batch_size=100, columns={name: ad.Output.arrow()}, **options)
    return pa.chunked_array([pa.array(batch[name]) for batch in loader])


@pytest.mark.parametrize(
    "text", ["007", "-5", "+5", "0x1F", "0xFFFFFFFF", "1.5", "", "2147483648", "true", " 1", "1e3"]
)
def test_partitions_have_pyarrows_types(tmp_path, text):
    write(tmp_path, **{"key=1": {"id": [0]}, f"key={text}": {"id": [1]}, "other": {"id": [2]}})
    assert values(tmp_path, "key") == ds.dataset(tmp_path, partitioning="hive").to_table()["key"]
    assert list(next(iter(ad.Loader(tmp_path, batch_size=1)))) == ["id"]


def test_a_files_own_column_wins(tmp_path):
    days = [datetime.date(2026, 1, 2), datetime.date(2026, 1, 3)]
    write(tmp_path, **{"day=2026-01-01": {"day": days, "key": [1, 2]}})
    write(tmp_path, **{"key=5": {"day": days, "key": [3, 4]}})
    assert values(tmp_path, "day").to_pylist() == days * 2
    assert values(tmp_path, "key", filter=F("day") > days[0]).to_pylist() == [2, 4]
    assert values(tmp_path, "key", filter=F("key") < 6).to_pylist() == [1, 2, 3, 4]


@pytest.mark.parametrize("more", [pc.scalar(True), F("id") >= 0])
def test_a_filter_on_partitions_opens_no_file_that_it_excludes(tmp_path, more):
    write(tmp_path, **{f"label={it}": {"id": [it]} for it in range(3)})
    dataset = ds.dataset(tmp_path, partitioning="hive")
    (tmp_path / "label=0/0.parquet").write_bytes(b"damaged")
    for source in [tmp_path, dataset]:
        assert values(source, "id", filter=(F("label") > 0) & more).to_pylist() == [1, 2]
        assert list(ad.Loader(source, batch_size=1, filter=F("label") > 5)) == []


def test_rows_with_nan_are_not_pruned(tmp_path):
    write(tmp_path, a={"x": [1.0, float("nan")], "id": [0, 1]})
    assert values(tmp_path, "id", filter=F("x") != 1).to_pylist() == [1]


def test_a_state_is_of_the_rows_that_a_filter_chose(tmp_path):
    write(tmp_path, **{f"label={it}": {"id": range(10)} for it in range(2)})
    zero = F("label") == 0
    filters = [
        None,
        zero,
        ~zero,
        zero & (F("id") < 5),
        zero & (F("id") >= 5),
        zero & (F("id") != 1),
        zero & (F("id") != 2),
    ]
    for source in [tmp_path, ds.dataset(tmp_path, partitioning="hive")]:
        loaders = [ad.Loader(source, batch_size=2, filter=it) for it in filters]
        for loader in loaders:
            state = loader.state_dict()
            assert state["format"] == (1 if loader is loaders[0] else 2)
            for other in (it for it in loaders if it is not loader):
                with pytest.raises(ValueError, match="`filter`"):
                    other.load_state_dict(state)
    state = ad.Loader(tmp_path, batch_size=2, filter=zero).state_dict()
    write(tmp_path, **{"label=2": {"id": [0]}})
    ad.Loader(tmp_path, batch_size=2, filter=F("label") < 1).load_state_dict(state)


def test_errors_under_a_filter(tmp_path):
    write(tmp_path, a={"id": range(20), "x": [None if it in (3, 17) else it for it in range(20)]})
    loader = ad.Loader(tmp_path, batch_size=2, filter=F("id").isin([1, 4, 15, 17]))
    with pytest.raises(ValueError, match="row 17"):
        list(loader)
    write(tmp_path, b={"id": range(20), "x": range(20)})
    (tmp_path / "b/0.parquet").replace(tmp_path / "a/0.parquet")
    with pytest.raises(ValueError, match="changed since the `filter`"):
        list(loader)
    for source, expression, error, text in [
        (tmp_path, F("absent") > 1, ValueError, "absent"),
        (tmp_path, F("id") + 1, (TypeError, ValueError), "bool"),
        (tmp_path, "id > 1", TypeError, "pyarrow expression"),
        (pa.table({"id": [1]}), F("id") > 1, ValueError, "before you give it"),
    ]:
        with pytest.raises(error, match=text):
            ad.Loader(source, batch_size=1, filter=expression)


def test_a_dataset_with_its_own_filter_warns_and_knows_its_files(tmp_path):
    def make(**options):
        return ad.Loader(ds.dataset(tmp_path).filter(F("id") > 0), batch_size=2, **options)

    write(tmp_path, b={"id": range(10)}, c={"id": range(10)})
    with pytest.warns(match="`filter=`"):
        make(shuffle=True)
    make().load_state_dict(state := make().state_dict())
    write(tmp_path, a={"id": range(10)})
    with pytest.raises(ValueError, match="other files"):
        make().load_state_dict(state)


OBJECTS = [
    [{"box": [1, 2], "label": 5, "parts": [{"n": 1}]}, {"box": [3, 4], "label": None, "parts": []}],
    [],
    None,
    [None, {"box": [7, 8], "label": 6, "parts": [{"n": 2}]}],
]


@pytest.mark.parametrize("lists", [pa.list_, pa.large_list, pa.list_view])
def test_a_field_of_a_list_of_structs(tmp_path, lists):
    table = pa.table(
        {"objects": pa.array([[], *OBJECTS], lists(pa.array(OBJECTS).type.value_type))}
    )[1:]
    boxes, labels = [[1, 2], [3, 4], [-1, -1], [7, 8]], [[5, -1], [-1, -1], [-1, -1], [-1, 6]]
    sources = [table, lambda: [table[:1], table[1:]]]
    if lists is not pa.list_view:
        pq.write_table(table, tmp_path / "a.parquet")
        sources.append(tmp_path)
    columns = {
        "box": ad.Output.ragged("objects.box", fill=-1),
        "label": ad.Output.padded("objects.label", fill=-1),
        "n": ad.Output.arrow("objects.parts.n"),
    }
    for source in sources:
        (batch,) = ad.Loader(source, batch_size=4, columns=columns)
        assert (batch["box"].tolist(), batch["box_offsets"].tolist()) == (boxes, [0, 2, 2, 2, 4])
        assert batch["label"].tolist() == labels
        assert pa.array(batch["n"]).to_pylist() == [[[1], []], [], None, [None, [2]]]
    own = ad.to_device(table, "cpu")
    for column, field in [(table["objects"], "{}"), (table, "objects.{}"), (own, "objects.{}")]:
        assert ad.pad(column, field=field.format("label"), fill=-1)[0].tolist() == labels
        assert ad.to_ragged(column, field=field.format("box"), fill=-1).values.tolist() == boxes
    assert ad.pad(own["objects.label"], fill=-1)[0].tolist() == labels
    with pytest.raises((KeyError, ValueError), match="label"):
        ad.pad(table["objects"], field="absent")


def test_ragged_batches_suit_pytorch():
    import torch

    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 9, it).tolist() for it in rng.integers(0, 5, 50)]
    table = pa.table({"seen": pa.chunked_array([rows[:20], rows[20:]], pa.list_(pa.int16()))})
    columns = {"seen": ad.Output.ragged(dtype="int64"), "row": ad.Output.row_index()}
    bag = torch.nn.EmbeddingBag(9, 2, mode="sum", include_last_offset=True)
    for batch in ad.Loader(
        table, batch_size=8, shuffle=True, columns=columns, convert=torch.from_dlpack
    ):
        own = [rows[it] for it in batch["row"]]
        sums = torch.stack([bag.weight[it].sum(0) for it in own])
        torch.testing.assert_close(bag(batch["seen"], batch["seen_offsets"]), sums)
        jagged = torch.nested.nested_tensor_from_jagged(batch["seen"], batch["seen_offsets"])
        assert [it.tolist() for it in jagged.unbind()] == own


def test_the_recommender_learns(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/recommender.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.98  # never clicking gets 0.9 right
