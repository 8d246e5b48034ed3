"""Folders as their real writers leave them, and files with their writers' habits."""

import base64
import datetime
import json
import os
import shutil
import struct
import warnings

import arrow_device as ad
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from hudi import HudiTableBuilder
from pyiceberg.catalog.sql import SqlCatalog


def values(source, name="id", **options):
    loader = ad.Loader(source, batch_size=7, columns={name: ad.Output.arrow()}, **options)
    return [value for batch in loader for value in pa.array(batch[name]).to_pylist()]


@pytest.fixture(params=["local", "store"])
def read(request):
    """The sorted values of a path, of which nothing may warn."""
    options = {"filesystem": pa.fs.LocalFileSystem()} if request.param == "store" else {}

    def read(source, name="id", *, warns=None):
        with pytest.warns(match=warns) if warns else warnings.catch_warnings(action="error"):
            return sorted(values(source, name, **options))

    return read


def rows(*ids):
    return pa.table({"id": ids, "part": [f"p {it % 2}" for it in ids]})


@pytest.mark.parametrize("partition_by", [None, ["part"]])
@pytest.mark.parametrize("change", ["delete", "overwrite", "compact"])
def test_delta(tmp_path, read, change, partition_by):
    write_deltalake(tmp_path, rows(1, 2, 3, 4), partition_by=partition_by)
    write_deltalake(tmp_path, rows(5, 6), mode="append")
    assert read(tmp_path) == [1, 2, 3, 4, 5, 6]
    table, live = DeltaTable(tmp_path), [1, 2, 3, 4, 5, 6]
    if change == "delete":
        table.delete("id = 2")
        live.remove(2)
    elif change == "overwrite":
        write_deltalake(table, rows(*(live := [8, 9])), mode="overwrite")
    else:
        table.optimize.compact()
    parts = [tmp_path / "part=p%200"] if partition_by else []
    for source in [tmp_path, f"{tmp_path}/**/*.parquet", *parts]:
        with pytest.raises(ValueError, match=r"no longer a part of it.*DeltaTable\(path\)\.scan"):
            read(source)
    assert sorted(values(lambda: DeltaTable(tmp_path).scan())) == live
    assert sorted(values(DeltaTable(tmp_path).to_pyarrow_dataset())) == live
    assert len(read(list(tmp_path.glob("[!_]*/*.parquet" if parts else "*.parquet")))) > len(live)
    table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    assert read(tmp_path) == live


def test_delta_whose_log_leaves_doubt_or_hides_rows(tmp_path, read):
    write_deltalake(tmp_path, rows(1))
    write_deltalake(tmp_path, rows(2), mode="append")
    pq.write_table(rows(3), tmp_path / "uncommitted.parquet")
    assert read(tmp_path, warns="does not have every one") == [1, 2, 3]
    (tmp_path / "uncommitted.parquet").unlink()
    DeltaTable(tmp_path).create_checkpoint()
    first, second = sorted((tmp_path / "_delta_log").glob("*.json"))
    log = [json.loads(line) for line in first.read_text().splitlines()]
    first.unlink()
    assert read(tmp_path, warns="only the end of its log") == [1, 2]

    # deltalake writes neither of these, so its own actions are changed as the protocol says.
    add, metadata = (next(it[key] for it in log if key in it) for key in ("add", "metaData"))
    vector = {"storageType": "i", "pathOrInlineDv": "", "sizeInBytes": 0, "cardinality": 1}
    mapped = metadata | {"configuration": {"delta.columnMapping.mode": "name"}}
    for reason, actions in {
        "deletion vectors hide": [{"add": add | {"deletionVector": vector}}, {"remove": add}],
        "mapped to other names": [{"metaData": mapped}],
    }.items():
        second.with_name(f"{2:020}.json").write_text("\n".join(map(json.dumps, actions)))
        with pytest.raises(ValueError, match=reason):
            read(tmp_path)


@pytest.fixture
def iceberg(tmp_path):
    catalog = SqlCatalog("a", uri=f"sqlite:///{tmp_path}/a.db", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("space")
    table = catalog.create_table("space.table", rows(1).schema)
    table.append(rows(1, 2, 3))
    table.append(rows(4))
    yield table, tmp_path / "space/table"
    catalog.close()


def test_iceberg_after_a_delete(iceberg, read):
    table, path = iceberg
    assert read(path) == read(path / "data") == read(f"{path}/data/*") == [1, 2, 3, 4]
    table.delete("id = 2")
    for source in [path, path / "data", path.parent]:
        with pytest.raises(ValueError, match=r"2 files, and 3 were.*to_arrow_batch_reader"):
            read(source)
    assert sorted(values(lambda: table.scan().to_arrow_batch_reader())) == [1, 3, 4]
    live = {os.path.basename(task.file.file_path) for task in table.scan().plan_files()}
    for file in (path / "data").iterdir():
        if file.name not in live:
            file.unlink()
    assert read(path) == [1, 3, 4]
    assert read(f"{path}/data/*", warns="does not show that all are live") == [1, 3, 4]


def test_iceberg_after_a_rename(iceberg, read):
    table, path = iceberg
    with table.update_schema(allow_incompatible_changes=True) as schema:
        schema.delete_column("id")
    with table.update_schema() as schema:
        schema.rename_column("part", "id")
    with pytest.raises(ValueError, match="renamed"):
        read(path)
    assert set(values(lambda: table.scan().to_arrow_batch_reader())) == {"p 0", "p 1"}


def test_hudis_reader_gives_the_rows_of_a_refused_table(tmp_path, read):
    (timeline := tmp_path / ".hoodie").mkdir()
    properties = "table.name=t table.type=COPY_ON_WRITE table.version=6 timeline.layout.version=1"
    (timeline / "hoodie.properties").write_text(
        "".join(f"hoodie.{it}\n" for it in properties.split())
    )
    own = ["commit_time", "commit_seqno", "record_key", "partition_path", "file_name"]
    for value, time in [(1, "20260101000000000"), (2, "20260102000000000")]:
        name, columns = f"a-0_0-1-1_{time}.parquet", {f"_hoodie_{it}": [time] for it in own}
        pq.write_table(pa.table(columns | {"id": [value]}), tmp_path / name)
        commit = {"partitionToWriteStats": {"": [{"fileId": "a-0", "path": name}]}}
        (timeline / f"{time}.commit").write_text(json.dumps(commit))
    with pytest.raises(ValueError, match="the batches of a Hudi reader"):
        read(tmp_path)
    table = HudiTableBuilder.from_base_uri(str(tmp_path)).build()
    assert values(table.read_stream) == values(table.read()) == [2]


def test_hudi_and_databricks_by_their_names(tmp_path, read):
    (hudi := tmp_path / "hudi/.hoodie").mkdir(parents=True)
    (hudi / "hoodie.properties").touch()
    pq.write_table(rows(1), hudi.with_name("a-0_0-1-1_20260101.parquet"))
    pq.write_table(rows(2), hudi.with_name("b-0_0-1-1_20260101.parquet"))
    assert read(hudi.parent) == [1, 2]
    (log := hudi.with_name(".a-0_20260101.log.1_0-1-1")).touch()
    with pytest.raises(ValueError, match="log files"):
        read(hudi.parent)
    log.unlink()
    pq.write_table(rows(3), later := hudi.with_name("b-0_0-2-2_20260102.parquet"))
    with pytest.raises(ValueError, match=r"several versions.*A list of files"):
        read(hudi.parent)
    assert read([hudi.with_name("a-0_0-1-1_20260101.parquet"), later]) == [1, 3]

    (bricks := tmp_path / "bricks").mkdir()
    pq.write_table(rows(1), bricks / "new.parquet")
    (bricks / "_committed_2").write_text('{"added": ["new.parquet"], "removed": ["old.parquet"]}')
    assert read(bricks) == [1]
    pq.write_table(rows(2), bricks / "old.parquet")
    with pytest.raises(ValueError, match=r"old\.parquet.* no longer"):
        read(bricks)


def test_a_saved_dataset_gives_the_files_that_it_lists(tmp_path, read):
    datasets.Dataset.from_dict({"id": range(100, 130)}).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_dict({"id": range(20)}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": -row["id"]})
    shutil.copy(next(tmp_path.glob("cache-*")), tmp_path / "tmpab12cd")
    assert read(tmp_path) == read(f"{tmp_path}/*.arrow") == list(range(20))
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ValueError, match="data-00001-of-00002"):
        read(tmp_path)


def test_several_splits_are_named(tmp_path, read):
    splits = {name: datasets.Dataset(rows(id)) for id, name in enumerate(["fit", "holdout"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", warns='"fit", "holdout".*give one.s folder') == [0, 1]
    assert read(tmp_path / "saved/fit") == [0]
    (hub := tmp_path / "hub").mkdir()
    for id, name in enumerate(["train-00000-of-00001", "test-00000-of-00001", "training"]):
        pq.write_table(rows(id), hub / f"{name}.parquet")
    assert read(hub, warns='"test", "train".*or a glob') == [0, 1, 2]
    assert read(f"{hub}/train*") == [0, 2]


def test_names_in_a_folder(tmp_path, read):
    (tmp_path / "sub/_hidden").mkdir(parents=True)
    names = ["a.parquet", "sub/b.parquet", "c.parquet.gzip", "sub/_hidden/d.parquet"]
    for id, name in enumerate([*names, "x.parquet.bak", "x.parquet~", "x.parquet._COPYING_"]):
        pq.write_table(rows(id), tmp_path / name)
    for source in [
        tmp_path,
        f"{tmp_path}/",
        f"{tmp_path}/**",
        f"{tmp_path}/*",
        f"file://{tmp_path}",
    ]:
        assert read(source) == [0, 1, 2]
    assert read(f"{tmp_path}/**/*.parquet") == [0, 1]
    assert read(f"{tmp_path}/*/_hidden") == [3]
    assert read(f"{tmp_path}/*.bak") == read(tmp_path / "x.parquet.bak") == [4]
    with pytest.raises(FileNotFoundError, match="nothing"):
        read(tmp_path / "nothing")


def encrypt(table, path, **settings):
    import pyarrow.parquet.encryption as pe

    class Plain(pe.KmsClient):
        def wrap_key(self, key, _):
            return base64.b64encode(key)

        def unwrap_key(self, key, _):
            return base64.b64decode(key)

    factory, connection = pe.CryptoFactory(lambda _: Plain()), pe.KmsConnectionConfig()
    keys = pe.EncryptionConfiguration("f", column_keys={"c": ["part"]}, **settings)
    properties = factory.file_encryption_properties(connection, keys)
    pq.write_table(table, path, encryption_properties=properties)
    config = ds.ParquetDecryptionConfig(factory, connection, pe.DecryptionConfiguration())
    options = ds.ParquetFragmentScanOptions(decryption_config=config)
    return ds.dataset(path, format=ds.ParquetFileFormat(default_fragment_scan_options=options))


def test_encrypted_files(tmp_path, read):
    route = encrypt(rows(1, 2), tmp_path / "whole")
    with pytest.raises(ValueError, match=r"whole.*is encrypted.*decryption_config"):
        read(tmp_path)
    assert values(route) == [1, 2]
    route = encrypt(rows(1, 2), tmp_path / "some", plaintext_footer=True)
    assert read(tmp_path / "some") == [1, 2]
    with pytest.raises(ValueError, match=r"is encrypted.*decryption_config"):
        read(tmp_path / "some", "part")
    assert values(route, "part") == ["p 1", "p 0"]


def change_footer(path, old, new):
    data = path.read_bytes()
    start = len(data) - 8 - struct.unpack("<I", data[-8:-4])[0]
    assert old in data[start:-8]
    footer = data[start:-8].replace(old, new, 1)
    path.write_bytes(data[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1")


def test_footers_that_pyarrow_reads(tmp_path, read):
    path, table = tmp_path / "a.parquet", pa.table({"id": range(6)})
    pq.write_table(table, path, use_dictionary=False)
    # In Thrift, after field 9 with the first page's offset, comes a new field 11, and then 12.
    change_footer(path, b"\x26\x08\x3c", b"\x26\x08\x26\x00\x1c")
    assert pq.read_metadata(path).row_group(0).column(0).dictionary_page_offset == 0
    assert read(path) == pq.read_table(path)["id"].to_pylist() == list(range(6))
    change_footer(path, b"\x16\x0c\x19", b"\x16\x00\x19")
    assert pq.read_metadata(path).num_rows == 0
    assert read(path) == list(range(6))
    for stale in [rows(1).schema, pa.schema({"old": pa.int64()}), pa.schema({"id": pa.string()})]:
        with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(stale.serialize())})
        assert read(path) == pq.read_table(path)["id"].to_pylist() == list(range(6))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("words", [[f"w{it}" for it in range(128)], list(range(128))])
def test_a_dictionary_that_uses_every_key(tmp_path, shuffle, words):
    keys = pa.array(np.arange(256) % 128, pa.int8())
    table = pa.table({"id": pa.DictionaryArray.from_arrays(keys, words)})
    pq.write_table(table, tmp_path / "a.parquet")
    for source in [table, tmp_path]:
        assert sorted(values(source, shuffle=shuffle)) == sorted(words * 2)
        batch = next(iter(ad.Loader(source, batch_size=200, columns={"id": ad.Output.arrow()})))
        assert pa.array(batch["id"]).type == table["id"].type


@pytest.mark.parametrize("nest", [lambda it: it, lambda it: [None, it, it]])
def test_int96_past_nanoseconds(tmp_path, nest):
    times = [datetime.datetime(2020, 1, 1)] * 12 + [None, datetime.datetime(9999, 12, 31)]
    table, path = pa.table({"id": [nest(it) for it in times]}), tmp_path / "a.parquet"
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False, "row_group_size": 10}
    pq.write_table(table[:13], path, **options)
    assert values(path) == table["id"][:13].to_pylist()
    pq.write_table(table, path, **options)
    with pytest.raises(ValueError, match=r'row 13 of column "id".*coerce_int96_timestamp_unit'):
        values(path)
    route = ds.dataset(path, format=ds.ParquetFileFormat(coerce_int96_timestamp_unit="us"))
    assert values(route) == table["id"].to_pylist()


@pytest.mark.parametrize("group_rows", [1000, 200_000])
@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_file_that_changes_in_mid_epoch(tmp_path, group_rows, is_atomic):
    def write(path, ids):
        options = {"use_dictionary": False, "compression": None, "data_page_size": 4096}
        pq.write_table(pa.table({"id": ids}), path, row_group_size=group_rows, **options)

    write(path := tmp_path / "a.parquet", np.arange(200_000))
    os.utime(path, (0, 0))  # a filesystem's clock may not tick between two writes
    loader = ad.Loader(path, batch_size=1000, window=1000, prefetch=0)
    epoch = iter(loader)
    found = next(epoch)["id"].tolist()
    write(tmp_path / "new" if is_atomic else path, -np.arange(200_000))
    if is_atomic:
        os.replace(tmp_path / "new", path)
        assert found + [it for batch in epoch for it in batch["id"].tolist()] == [*range(200_000)]
        return
    with pytest.raises(ValueError, match=r"a\.parquet.*changed while it was read; resume from a"):
        for batch in epoch:
            found += batch["id"].tolist()
    assert found == list(range(len(found)))
    loader.load_state_dict(loader.state_dict())
    assert next(iter(loader))["id"].tolist()[0] == -len(found)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_columns_that_only_some_files_have(tmp_path, suffix):
    tables = [
        pa.table({"id": [0], "s": [{"a": 1}]}),
        pa.table({"x": [1.5], "id": [1], "s": [{"a": 2, "b": 3}], "tokens": [[7, 8]]}),
        pa.table({"id": [2], "x": [2.5]}),
    ]
    for index, table in enumerate(tables):
        ds.write_dataset(table, tmp_path / str(index), format=suffix)
    columns = {
        "x": ad.Output.column(fill=-1),
        "s.b": ad.Output.column(fill=-1),
        "all": ad.Output.matrix(["id", "s"], fill=-1),
        "tokens": ad.Output.ragged(fill=0),
    }
    for source in [tmp_path, tables]:
        (batch,) = ad.Loader(source, batch_size=3, columns=columns, missing="null")
        assert {name: it.tolist() for name, it in batch.items()} == {
            "x": [-1, 1.5, 2.5],
            "s.b": [-1, 3, -1],
            "all": [[0, 1, -1], [1, 2, 3], [2, -1, -1]],
            "tokens": [7, 8],
            "tokens_offsets": [0, 0, 2, 2],
        }
    assert values(tmp_path, "x", missing="null") == [None, 1.5, 2.5]
    assert values(tmp_path, missing="null", filter=pc.field("x") > 2) == [2]
    assert values(tmp_path, missing="null", filter=pc.field("x").is_null()) == [0]
    for paths, name in [(tmp_path, "x"), ([tmp_path / "1", tmp_path / "2"], "tokens")]:
        with pytest.raises((KeyError, ValueError), match='missing="null"'):
            values(paths, name)
    with pytest.raises((KeyError, ValueError), match="nowhere"):
        values(tmp_path, "nowhere", missing="null")


def test_more_kinds_of_source(tmp_path):
    ds.write_dataset(
        rows(*range(20)),
        tmp_path,
        format="parquet",
        partitioning=["part"],
        partitioning_flavor="hive",
    )
    odd = list(range(1, 20, 2))
    assert sorted(values(pq.ParquetDataset(tmp_path))) == list(range(20))
    assert values(pq.ParquetDataset(tmp_path, filters=[("part", "=", "p 1")])) == odd
    assert (
        values(ds.dataset(tmp_path, partitioning="hive").scanner(filter=pc.field("part") == "p 1"))
        == odd
    )
    stream = (
        datasets.Dataset(rows(*range(3000))).to_iterable_dataset(3).filter(lambda it: it["id"] % 2)
    )
    assert values(stream) == list(range(1, 3000, 2))

    from torch.utils.data import DataLoader

    loader = ad.Loader(stream, batch_size=100, columns=["id"])
    with warnings.catch_warnings(action="ignore"):
        assert sum(len(it["id"]) for it in DataLoader(loader, None, num_workers=2)) == 1500


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_state_of_one_selection_is_refused_by_another(tmp_path, is_saved):
    whole = datasets.Dataset.from_dict({"id": range(400)})
    if is_saved:
        whole.save_to_disk(tmp_path, num_shards=2)
        whole = datasets.load_from_disk(tmp_path)
    loaders = [
        ad.Loader(whole.select(range(it, it + 100)), batch_size=8) for it in (0, 100, 200, 0)
    ]
    state = loaders[0].state_dict()
    for other in loaders[1:3]:
        with pytest.raises(ValueError, match=r'other files or rows.*take its "selection" out'):
            other.load_state_dict(state)
    loaders[3].load_state_dict(state)
    del state["selection"]
    loaders[1].load_state_dict(state)
