"""Train a small classifier on a Parquet file, and write its hidden activations back.

python examples/train.py [FILE.parquet] [--output hidden.parquet]

The file needs an `image` column of tensors or equal lists, and a `label` column of 0 to 9.
"""

import argparse
import tempfile
from pathlib import Path

import arrow_device as ad
import pyarrow as pa
import pyarrow.parquet as pq
import torch


def write_sample(path: Path) -> Path:
    """Ten patterns under noise."""
    labels = torch.randint(10, (1000,))
    images = (torch.rand(10, 8, 8)[labels] * 12 + torch.rand(1000, 8, 8) * 4).to(torch.uint8)
    pq.write_table(pa.table({"image": ad.to_arrow(images), "label": ad.to_arrow(labels)}), path)
    return path


def train(path: Path, output: Path) -> None:
    def batches() -> pa.RecordBatchReader:
        file = pq.ParquetFile(path)
        return pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches())

    columns = {
        "x": ad.Output.matrix(["image"], dtype="float32"),
        "y": ad.Output.column("label", dtype="int64"),
    }
    loader = ad.Loader(
        batches, batch_size=64, shuffle=True, seed=0, columns=columns, convert=torch.from_dlpack
    )

    body = torch.nn.Sequential(torch.nn.LazyLinear(32), torch.nn.ReLU())
    model = torch.nn.Sequential(body, torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for epoch in range(10):
        right = rows = 0
        for batch in loader:
            scores = model(batch["x"])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch["y"]).backward()
            optimizer.step()
            right += int((scores.argmax(1) == batch["y"]).sum())
            rows += len(scores)
        print(f"epoch {epoch}: training accuracy {right / rows:.3f}")

    with torch.no_grad():
        in_order = ad.Loader(batches, batch_size=512, columns=columns, convert=torch.from_dlpack)
        hidden = torch.cat([body(batch["x"]) for batch in in_order])
    pq.write_table(pa.table({"hidden": ad.to_arrow(hidden)}), output)

    stored = pq.read_table(output)["hidden"].combine_chunks()
    assert (stored.to_numpy_ndarray() == hidden.numpy()).all()
    print(f"wrote {len(stored)} rows of {stored.type} to {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--output", type=Path, default=Path("hidden.parquet"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(arguments.file or write_sample(Path(folder) / "sample.parquet"), arguments.output)
