"""Batch inference on Spark: list columns through a PyTorch model and back, with `mapInArrow`.

python examples/spark_inference.py

It runs Spark in local mode, and compares the result with that of a single process.
"""

import os
import sys
from collections.abc import Iterator

import arrow_device as ad
import pyarrow as pa
import torch
from pyspark.sql import SparkSession


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))


def predict(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Runs on each executor, once for each partition."""
    model = make_model()
    for batch in batches:
        features = torch.from_dlpack(ad.to_tensor(batch["features"], dtype="float32"))
        with torch.no_grad():
            scores = model(features)
        # Spark knows plain lists, and no tensor type.
        yield pa.record_batch({"id": batch["id"], "scores": ad.to_arrow(scores, kind="list")})


def main() -> None:
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "300",
    }
    features = torch.rand(2000, 8, generator=torch.Generator().manual_seed(1))
    table = pa.table({"id": range(len(features)), "features": ad.to_arrow(features, kind="list")})

    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark:
        frame = spark.createDataFrame(table).repartition(2)
        result = frame.mapInArrow(predict, "id long, scores array<float>").orderBy("id").toArrow()

    scores = torch.from_dlpack(ad.to_tensor(result["scores"]))
    torch.testing.assert_close(scores, make_model()(features))
    print(f"{len(scores)} rows from Spark agree with a single process")


if __name__ == "__main__":
    main()
