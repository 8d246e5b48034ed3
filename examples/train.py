"""Train a small classifier on Parquet or Arrow files, and write its hidden activations back.

python examples/train.py [FOLDER or FILE] [--checkpoint FILE] [--output hidden.parquet]

The files need an `image` column of tensors or equal lists, and a `label` column of 0 to 9. With a
checkpoint, a run that was stopped at any point goes on from the last step that it saved.
"""

import argparse
import tempfile
from pathlib import Path

import arrow_device as ad
import pyarrow as pa
import pyarrow.parquet as pq
import torch

COLUMNS = {
    "x": ad.Output.matrix(["image"], dtype="float32"),
    "y": ad.Output.column("label", dtype="int64"),
}


def write_sample(folder: Path) -> Path:
    """Ten patterns under noise, in four files."""
    patterns = torch.rand(10, 8, 8) * 12
    for part in range(4):
        labels = torch.randint(10, (250,))
        images = (patterns[labels] + torch.rand(250, 8, 8) * 4).to(torch.uint8)
        table = pa.table({"image": ad.to_arrow(images), "label": ad.to_arrow(labels)})
        pq.write_table(table, folder / f"part-{part}.parquet")
    return folder


def train(data: Path, epochs: int, checkpoint: Path | None) -> torch.nn.Sequential:
    loader = ad.Loader(
        data,
        batch_size=64,
        shuffle=True,
        memory="1GiB",
        seed=0,
        columns=COLUMNS,
        convert=torch.from_dlpack,
    )
    body = torch.nn.Sequential(torch.nn.LazyLinear(32), torch.nn.ReLU())
    model = torch.nn.Sequential(body, torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
        print(f"resuming from {checkpoint}")

    for epoch in range(loader.epoch, epochs):
        right = rows = 0
        for batch in loader:
            scores = model(batch["x"])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch["y"]).backward()
            optimizer.step()
            right += int((scores.argmax(1) == batch["y"]).sum())
            rows += len(scores)

            step = loader.state_dict()["step"]
            if step % 10 == 0 or step == len(loader):
                if checkpoint:
                    # Renamed into place, so that a stop in mid-write leaves the one before.
                    partial = checkpoint.with_suffix(".partial")
                    torch.save({name: it.state_dict() for name, it in parts.items()}, partial)
                    partial.replace(checkpoint)
                progress = f"epoch {epoch}, step {step} of {len(loader)}"
                print(f"{progress}: training accuracy {right / rows:.3f}", flush=True)
    return model


def write_hidden(model: torch.nn.Sequential, data: Path, output: Path) -> None:
    in_order = ad.Loader(data, batch_size=512, columns=COLUMNS, convert=torch.from_dlpack)
    with torch.no_grad():
        hidden = torch.cat([model[0](batch["x"]) for batch in in_order])
    pq.write_table(pa.table({"hidden": ad.to_arrow(hidden)}), output)

    stored = pq.read_table(output)["hidden"].combine_chunks()
    assert (stored.to_numpy_ndarray() == hidden.numpy()).all()
    print(f"wrote {len(stored)} rows of {stored.type} to {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--output", type=Path, default=Path("hidden.parquet"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        data = arguments.data or write_sample(Path(folder))
        write_hidden(train(data, arguments.epochs, arguments.checkpoint), data, arguments.output)
