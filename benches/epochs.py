"""Shuffled epochs from Arrow data in memory to PyTorch tensors, in rows per second.

python benches/epochs.py

The peers are Hugging Face `datasets` in torch format and two hand-written loops. One takes each
batch's rows with pyarrow. The other indexes NumPy arrays that it joins, stacks and pads before the
clock starts, which costs a second copy of the data. Each epoch is first checked against ours.
"""

import statistics
import time
import warnings

import arrow_device as ad
import datasets
import numpy as np
import pyarrow as pa
import torch
from race import pad_with_numpy, rng, token_lists

BATCH = 1024
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def chunked(columns):
    table = pa.table(columns)
    return pa.Table.from_batches(
        table.append_column("id", pa.array(np.arange(len(table)))).to_batches(10_000)
    )


def contestants(table, outputs, to_numpy, finish):
    loader = ad.Loader(
        table,
        batch_size=BATCH,
        shuffle=True,
        columns=outputs | {"id": "id"},
        convert=torch.from_dlpack,
    )
    dataset, joined = (
        datasets.Dataset(table).with_format("torch"),
        table.combine_chunks().to_batches()[0],
    )

    def convert(batch):
        return to_numpy(batch) | {"id": batch["id"].to_numpy()}

    def loop(gather):
        order = rng.permutation(len(table))
        for start in range(0, len(order), BATCH):
            yield {
                name: torch.from_numpy(values)
                for name, values in gather(order[start : start + BATCH]).items()
            }

    arrays = convert(joined)
    return {
        "ours": lambda: loader,
        "pyarrow": lambda: loop(lambda rows: convert(joined.take(rows))),
        "NumPy": lambda: loop(
            lambda rows: {name: values.take(rows, 0) for name, values in arrays.items()}
        ),
        "datasets": lambda: map(finish, dataset.shuffle(keep_in_memory=True).iter(BATCH)),
    }


def embeddings():
    matrix = rng.random((100_000, 384), "float32")
    table = chunked({"x": pa.FixedSizeListArray.from_arrays(matrix.ravel(), 384)})
    return contestants(
        table,
        {"x": "x"},
        lambda batch: {"x": batch["x"].flatten().to_numpy().reshape(-1, 384)},
        lambda batch: batch,
    )


def tabular():
    columns = {f"c{i}": rng.random(200_000, "float32") for i in range(32)}

    def to_numpy(batch):
        return {"x": batch.drop_columns("id").to_tensor(row_major=True).to_numpy()}

    def finish(batch):
        return {"x": torch.stack([batch[name] for name in columns], 1), "id": batch["id"]}

    return contestants(chunked(columns), {"x": ad.Output.matrix(list(columns))}, to_numpy, finish)


def tokens():
    lists = token_lists(100_000, 256)

    def to_numpy(batch):
        return dict(zip(["x", "x_mask"], pad_with_numpy(batch["x"], 256), strict=True))

    def finish(batch):
        padded = torch.nn.utils.rnn.pad_sequence(batch["x"], batch_first=True)
        padded = torch.nn.functional.pad(padded, (0, 256 - padded.shape[1]))
        mask = torch.arange(256) < torch.tensor([len(row) for row in batch["x"]])[:, None]
        return {"x": padded, "x_mask": mask, "id": batch["id"]}

    return contestants(chunked({"x": lists}), {"x": ad.Output.padded(length=256)}, to_numpy, finish)


def in_order(epoch):
    batches = list(epoch)
    order = torch.cat([batch["id"] for batch in batches]).argsort()
    return {name: torch.cat([batch[name] for batch in batches])[order] for name in batches[0]}


def rate(open_epoch):
    start = time.perf_counter()
    return sum(len(batch["id"]) for batch in open_epoch()) / (time.perf_counter() - start)


if __name__ == "__main__":
    print("| Data | Ours | pyarrow loop | NumPy loop | `datasets` | Ours / best |")
    print("|---|--:|--:|--:|--:|--:|")
    for data in [embeddings, tabular, tokens]:
        epochs = data()
        expected = in_order(epochs["ours"]())
        for open_epoch in epochs.values():
            torch.testing.assert_close(
                in_order(open_epoch()), expected, rtol=0, atol=0, check_dtype=False
            )
        del expected
        # They take turns, since the machine's speed drifts. `datasets` is too slow to repeat.
        rates = {name: [] for name in epochs}
        for turn in range(4):
            for name, epoch in epochs.items():
                repeats = int(turn == 0) if name == "datasets" else 5
                rates[name] += [rate(epoch) for _ in range(repeats)]
        ours, *peers = map(statistics.median, rates.values())
        listed = " | ".join(f"{rows / 1e6:.3g}M" for rows in [ours, *peers])
        print(f"| {data.__name__} | {listed} | {ours / max(peers):.1f}x |", flush=True)
