"""Has the real Ray, Daft, Spark and `datasets` write files, and reads them. `.ci/deep` runs it.

Each writer runs in its own process, in which it reads its file with its types registered. Then this
process, which has imported none of them, reads all the files again.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.testing import assert_array_equal

IMAGES = np.arange(120, dtype=np.uint8).reshape(4, 2, 5, 3)
RAGGED = [image[: 1 + row % 2, : 2 + row].copy() for row, image in enumerate(IMAGES)]
VECTORS = np.array([[1.0, 0, 2], [0, 0, 7], [3, 4, 5], [0, 0, 0]])
BOXES = [np.arange(4 * count, dtype=np.float32).reshape(-1, 4) for count in (2, 0, 3, 1)]
EXPECTED = {
    "ray": {"fixed": IMAGES, "ragged": RAGGED},
    "daft": {
        "fixed": IMAGES,
        "any": IMAGES,
        "ragged": RAGGED,
        "image": IMAGES,
        "any_image": RAGGED,
        "embedding": VECTORS,
    },
    "spark": {"features": VECTORS},
    "datasets": {"fixed": IMAGES, "ragged": BOXES},
}


def write_ray(folder):
    import ray

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, logging_level=40)
    rows = [{"fixed": fixed, "ragged": other} for fixed, other in zip(IMAGES, RAGGED, strict=True)]
    ray.data.from_items(rows, override_num_blocks=1).write_parquet(folder)
    ray.shutdown()


def write_daft(folder):
    import daft

    frame = daft.from_pydict({"any": list(IMAGES), "ragged": RAGGED, "embedding": list(VECTORS)})
    types, column = daft.DataType, daft.col
    casts = {
        "fixed": column("any").cast(types.tensor(types.uint8(), IMAGES.shape[1:])),
        "image": column("any").cast(types.image("RGB", 2, 5)),
        "any_image": column("ragged").cast(types.image("RGB")),
        "embedding": column("embedding").cast(types.embedding(types.float64(), 3)),
    }
    frame = frame.with_columns(casts)
    frame.write_parquet(folder)
    frame.to_arrow()  # registers Daft's type with pyarrow


def write_spark(folder):
    from pyspark.ml.linalg import Vectors
    from pyspark.sql import SparkSession

    spark = (
        SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    )
    rows = [
        (Vectors.sparse(3, row.nonzero()[0], row[row != 0]) if index % 2 else Vectors.dense(row),)
        for index, row in enumerate(VECTORS)
    ]
    spark.createDataFrame(rows, ["features"]).write.parquet(folder)
    spark.stop()


def write_datasets(folder):
    from datasets import Array2D, Array3D, Dataset, Features

    features = Features(fixed=Array3D((2, 5, 3), "uint8"), ragged=Array2D((None, 4), "float32"))
    Dataset.from_dict({"fixed": IMAGES, "ragged": BOXES}, features).to_parquet(
        f"{folder}/0.parquet"
    )


def check(writer, folder, is_registered):
    table = pq.read_table(list(Path(folder).glob("*.parquet")))
    # Spark's vectors have no extension type, and newer Rays write Arrow's own for one shape.
    names = [getattr(field.type, "extension_name", "arrow.") for field in table.schema]
    assert any(not name.startswith("arrow.") for name in names) == (
        is_registered and writer != "spark"
    )
    with pa.ipc.new_file(file := io.BytesIO(), table.schema) as ipc:
        ipc.write_table(table)
    for source in table, pa.ipc.open_file(file).read_all():
        for name, rows in EXPECTED[writer].items():
            column = source[name] if is_registered else source.select([name])
            for found, row in zip(ad.to_ragged(column), rows, strict=True):
                assert_array_equal(found.numpy(), row, strict=True)
            padded = ad.pad(column)[0].numpy()
            assert padded.sum() == sum(row.sum() for row in rows)
            if isinstance(rows, np.ndarray):
                assert_array_equal(ad.to_tensor(column).numpy(), rows, strict=True)
                assert_array_equal(ad.take(column, [3, 0]), rows[[3, 0]])
                assert_array_equal(ad.to_matrix(source, columns=[name]), rows.reshape(4, -1))
                batches = ad.Loader(source, batch_size=3, columns=[name])
                assert_array_equal(np.concatenate([batch[name] for batch in batches]), rows)
    print(f"{writer}: right {'with' if is_registered else 'without'} its types registered")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        globals()[f"write_{sys.argv[1]}"](sys.argv[2])
        check(*sys.argv[1:], is_registered=True)
    else:
        with tempfile.TemporaryDirectory() as root:
            for writer in EXPECTED:
                subprocess.run([sys.executable, __file__, writer, f"{root}/{writer}"], check=True)
                check(writer, f"{root}/{writer}", is_registered=False)
