"""Filesystems of pyarrow and fsspec. `real_s3.py` has a real server."""

import io
import pickle
import uuid

import arrow_device as ad
import fsspec
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem


def put(path, ids):
    pq.write_table(pa.table({"id": ids}), file := io.BytesIO(), compression=None)
    fsspec.filesystem("memory").pipe_file(path, file.getvalue())


@pytest.fixture
def root():
    root = f"/{uuid.uuid4()}"
    for part in range(5):
        put(f"{root}/{part}.parquet", range(10 * part, 10 * part + 10))
    yield root
    fsspec.filesystem("memory").rm(root, recursive=True)


def ids(batches):
    return [it for batch in batches for it in batch["id"].tolist()]


def test_urls_and_filesystems(root):
    memory = fsspec.filesystem("memory")
    for source, filesystem in [
        (f"memory://{root}", None),
        ([f"memory://{root}/{it}.parquet" for it in range(5)], None),
        (f"memory://{root}/*.parquet", memory),
        (root, pa.fs.PyFileSystem(pa.fs.FSSpecHandler(memory))),
    ]:
        loader = ad.Loader(source, filesystem=filesystem, batch_size=7)
        assert ids(loader) == ids(pickle.loads(pickle.dumps(loader))) == list(range(50))


def test_mistakes(root):
    for source, filesystem, error, text in [
        (f"memory://{root}/none", None, FileNotFoundError, "none"),
        (root, "memory", TypeError, "pyarrow's or fsspec's"),
        ([f"memory://{root}", "/local"], None, ValueError, "several places"),
        (pa.table({"id": [1]}), MemoryFileSystem(), TypeError, "is for paths"),
    ]:
        with pytest.raises(error, match=text):
            ad.Loader(source, filesystem=filesystem, batch_size=1)


@pytest.mark.parametrize("fault", ["reset", "store gave", "changed while"])
def test_a_failed_read_is_named_and_loses_no_row(root, fault):
    class Faulty(MemoryFileSystem):
        is_faulty = False

        def cat_file(self, path, start=None, end=None):
            if self.is_faulty and path.endswith("3.parquet"):
                if fault == "reset":
                    raise ConnectionError("reset")
                if fault == "store gave":
                    end -= 1
                else:
                    put(path, range(100, 110))
            return super().cat_file(path, start, end)

    loader = ad.Loader(root, filesystem=(filesystem := Faulty()), batch_size=5, window=5)
    filesystem.is_faulty, found = True, []
    with pytest.raises(ValueError, match=rf"3\.parquet.*{fault}") as caught:
        for batch in loader:
            found += ids([batch])
    assert fault == "reset" or "resume from a state" in str(caught.value)
    assert isinstance(caught.value.__cause__, ConnectionError) == (fault == "reset")
    filesystem.is_faulty = False
    put(f"{root}/3.parquet", range(30, 40))
    loader.load_state_dict(loader.state_dict())
    assert found + ids(loader) == list(range(50))


def test_python_ends_while_reads_are_under_way(python):
    python("""
        import io, time, arrow_device as ad, pyarrow as pa, pyarrow.parquet as pq
        from fsspec.implementations.memory import MemoryFileSystem

        class Slow(MemoryFileSystem):
            def cat_file(self, *arguments, **options):
                time.sleep(0.05)
                return super().cat_file(*arguments, **options)

        pq.write_table(pa.table({"id": [1]}), file := io.BytesIO())
        Slow().pipe({f"/data/{it}.parquet": file.getvalue() for it in range(100)})
        epoch = iter(ad.Loader("/data", filesystem=Slow(), batch_size=1, window=1))
        next(epoch)
    """)
