"""The loader on the S3 server that `.ci/deep s3` starts."""

import io
import os
import pickle

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import s3fs
from torch.utils.data import DataLoader

ADDRESS = f"127.0.0.1:{os.environ['S3_PORT']}"
QUERY = f"?region=us-east-1&scheme=http&endpoint_override={ADDRESS}"
ARROW = pa.fs.S3FileSystem(
    access_key="key",
    secret_key="secretkey",
    region="us-east-1",
    scheme="http",
    endpoint_override=ADDRESS,
)
FSSPEC = s3fs.S3FileSystem(
    key="key",
    secret="secretkey",
    endpoint_url=f"http://{ADDRESS}",
    client_kwargs={"region_name": "us-east-1"},
)
SOURCES = {
    "url": (f"s3://key:secretkey@bucket/python{QUERY}", None),
    "pyarrow": ("s3://bucket/python/", ARROW),
    "subtree": ("python/*/*.parquet", pa.fs.SubTreeFileSystem("bucket", ARROW)),
    "fsspec": ("s3://bucket/python", FSSPEC),
}


def put(part, sign=1):
    table = pa.table({"id": sign * np.arange(1000 * part, 1000 * (part + 1))})
    options = {"compression": None, "use_dictionary": False, "row_group_size": 500}
    pq.write_table(table, file := io.BytesIO(), **options)
    FSSPEC.pipe_file(f"bucket/python/part={part:02}/0.parquet", file.getvalue())


@pytest.fixture(params=SOURCES)
def make(request):
    for part in range(20):
        put(part)
    source, filesystem = SOURCES[request.param]
    return lambda **options: ad.Loader(source, filesystem=filesystem, batch_size=100, **options)


def ids(batches):
    return [it for batch in batches for it in batch["id"].tolist()]


def test_ranks_filters_and_pickles(make):
    chosen = (pc.field("part") >= 10) & (pc.field("id") < 17_200)
    ranks = [make(filter=chosen, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(it for rank in ranks for it in ids(rank)) == list(range(10_000, 17_200))
    assert ids(pickle.loads(pickle.dumps(make()))) == list(range(20_000))
    assert "secret" not in repr(ranks[0])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(make, method):
    workers = DataLoader(make(), None, num_workers=2, multiprocessing_context=method, timeout=60)
    assert ids(workers) == list(range(20_000))


@pytest.mark.parametrize("change", ["replace", "cut", "delete"])
def test_a_changed_object_is_named_and_loses_no_row(make, change):
    loader, found, path = make(window=100), [], "bucket/python/part=07/0.parquet"
    if change == "replace":
        put(7, sign=-1)  # of the same size, and perhaps in the same second
    elif change == "cut":
        FSSPEC.pipe_file(path, FSSPEC.cat_file(path)[:100])
    else:
        FSSPEC.rm_file(path)
    with pytest.raises(ValueError, match=r"part=07/0\.parquet"):
        for batch in loader:
            found += ids([batch])
    assert found == list(range(7000))
    put(7)
    loader.load_state_dict(loader.state_dict())
    assert found + ids(loader) == list(range(20_000))
