"""An epoch from a store in which every request takes 50 ms, beside pyarrow's scanner.

    tests/python/run --python benches/stores.py

Both read the same files through the same filesystem. A time is the best of three epochs, and
leaves out finding the files and their footers, which each has done before.
"""

import io
import tempfile
import time

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
from fsspec.implementations.local import LocalFileSystem

LATENCY = 0.05
COLUMNS = ["x", "label"]
fetched = []


class SlowFile(io.FileIO):
    def read(self, size=-1):
        time.sleep(LATENCY)
        fetched.append(len(data := super().read(size)))
        return data


class Slow(pa.fs.FSSpecHandler):
    """Listing, asking for a file's size and reading are one request each."""

    def get_file_info(self, paths):
        time.sleep(LATENCY)
        return super().get_file_info(paths)

    def get_file_info_selector(self, selector):
        time.sleep(LATENCY)
        return super().get_file_info_selector(selector)

    def open_input_file(self, path):
        return pa.PythonFile(SlowFile(path), mode="r")


def write(folder, files, groups, rows):
    rng, total = np.random.default_rng(0), groups * rows
    for file in range(files):
        x, unread = (
            pa.FixedSizeListArray.from_arrays(rng.random(total * 64, np.float32), 64)
            for _ in range(2)
        )
        table = pa.table({"x": x, "label": rng.integers(0, 10, total), "unread": unread})
        ds.write_dataset(
            table,
            f"{folder}/day={file % 4}",
            format="parquet",
            basename_template=f"{file}-{{i}}.parquet",
            existing_data_behavior="overwrite_or_ignore",
            min_rows_per_group=rows,
            max_rows_per_group=rows,
            file_options=ds.ParquetFileFormat().make_write_options(use_dictionary=False),
        )


def best(epoch):
    def once():
        start = time.perf_counter()
        sum(1 for _ in epoch())
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def fetched_by(folder, **options):
    fetched.clear()
    sum(1 for _ in ad.Loader(folder, shuffle=True, **options))
    return sum(fetched)


def main():
    filesystem = pa.fs.PyFileSystem(Slow(LocalFileSystem()))
    options = {"filesystem": filesystem, "batch_size": 256, "columns": COLUMNS}
    print("files x groups x rows   scanner  in order  shuffled   a rank of 8   filtered")
    for shape in [(64, 1, 1024), (8, 16, 1024), (4, 32, 8192), (128, 1, 8192), (8, 1, 131_072)]:
        with tempfile.TemporaryDirectory() as folder:
            write(folder, *shape)
            dataset = ds.dataset(folder, filesystem=filesystem)
            fragments = list(dataset.get_fragments())
            for fragment in fragments:
                fragment.ensure_complete_metadata()
            dataset = ds.FileSystemDataset(fragments, dataset.schema, dataset.format, filesystem)
            times = [best(dataset.scanner(columns=COLUMNS).to_batches)]
            times += [
                best(ad.Loader(folder, shuffle=it, **options).__iter__) for it in (False, True)
            ]
            shares = [
                fetched_by(folder, filter=it, rank=3, world_size=8, even=True, **options)
                / fetched_by(folder, filter=it, **options)
                for it in (None, pc.field("day") >= 2)
            ]
            name = " x ".join(map(str, shape))
            print(
                f"{name:21}", *(f"{it:7.2f} s" for it in times), *(f"{it:12.1%}" for it in shares)
            )


if __name__ == "__main__":
    main()
