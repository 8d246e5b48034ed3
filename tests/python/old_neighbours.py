"""The oldest versions that the manual names, and the ones before, for `.ci/deep oldest`."""

import arrow_device as ad
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

ROWS = {"a": [1.0, 2.0], "b": [3.0, 4.0]}
MATRIX = [[1, 3], [2, 4]]
IS_TOO_OLD = int(pa.__version__.partition(".")[0]) < 16
supported = pytest.mark.skipif(IS_TOO_OLD, reason="these versions are too old")


def query():
    return duckdb.sql("select * from (values (1, 3), (2, 4)) t(a, b)")


def epoch(source, **options):
    columns = {"x": ad.Output.matrix(["a", "b"])}
    (batch,) = ad.Loader(source, batch_size=2, columns=columns, **options)
    return batch["x"].tolist()


@pytest.mark.skipif(not IS_TOO_OLD, reason="these versions are supported")
def test_a_version_that_is_too_old_is_named():
    for call, advice in [
        (lambda: ad.to_tensor(pa.table(ROWS)["a"]), "pyarrow 16"),
        (lambda: ad.to_matrix(pd.DataFrame(ROWS)), "pandas 2.2"),
        (lambda: epoch(pd.DataFrame(ROWS)), "pandas 2.2"),
        (lambda: epoch(pl.LazyFrame(ROWS)), "polars 1.34"),
    ]:
        with pytest.raises(TypeError, match=f"install {advice} or later"):
            call()
    relation = query()
    assert epoch(relation) == MATRIX
    for read_again in [epoch, ad.to_matrix]:
        with pytest.raises(duckdb.Error, match=r"install duckdb 1\.3 or later"):
            read_again(relation)


@pytest.mark.parametrize("writable", [True, False])
def test_numpy_gives_and_gets_views(writable):
    values = np.arange(6.0).reshape(2, 3).T
    values.flags.writeable = writable
    view = np.asarray(ad.from_dlpack(values))
    assert np.shares_memory(view, values) and (view == values).all() and not view.flags.writeable
    assert np.asarray(ad.from_dlpack(values, copy=True)).flags.writeable
    assert np.asarray(ad.from_dlpack(values), "int8").tolist() == values.tolist()


@supported
def test_tables_frames_and_queries():
    for table in [pa.table(ROWS), pd.DataFrame(ROWS), pl.DataFrame(ROWS)]:
        ad.to_matrix(table, out=(out := np.zeros((2, 2))))
        assert out.tolist() == epoch(table) == MATRIX
    relation = query()
    assert ad.to_matrix(relation).tolist() == epoch(relation) == epoch(pl.LazyFrame(ROWS)) == MATRIX
    assert ad.to_tensor(pa.table(ROWS)["a"]).tolist() == [1, 2]
    assert ad.pad(pl.Series([[1], [2, 3]]))[0].tolist() == [[1, 0], [2, 3]]
    assert pa.record_batch(ad.from_matrix(np.array(MATRIX), ["a", "b"])).to_pydict() == ROWS
    column = pa.array(ad.to_arrow(np.ones((2, 3, 4))))
    assert column.type == pa.fixed_shape_tensor(pa.float64(), (3, 4))
    ad.register_pyarrow_types()


@supported
def test_files_datasets_and_filters(tmp_path):
    pq.write_table(pa.table(ROWS), path := tmp_path / "a.parquet")
    for source in [path, ds.dataset(path), pq.ParquetFile(path), pq.ParquetDataset(path)]:
        assert epoch(source) == MATRIX
    for source in [path, ds.dataset(path)]:
        assert epoch(source, filter=pc.field("a") > 1) == MATRIX[1:]


@supported
def test_pytorch_and_jax():
    import jax.numpy as jnp
    import torch

    for theirs in [torch.tensor(MATRIX).T, jnp.asarray(MATRIX).T]:
        assert ad.to_tensor(ad.to_arrow(theirs)).tolist() == theirs.tolist()
    result = ad.to_matrix(pa.table(ROWS), dtype="float32")
    assert torch.from_dlpack(result).data_ptr() == result.data_ptr()
    assert jnp.from_dlpack(result).tolist() == jnp.asarray(result).tolist() == MATRIX
    assert torch.from_dlpack(ad.to_tensor(pa.table(ROWS)["a"])).tolist() == [1, 2]
