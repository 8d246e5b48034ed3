"""Trains a small recommender on a partitioned folder, with no code between loader and model.

    python examples/recommender.py

It writes its own data: users of ten tastes, each of whom has seen some items and clicks on another.
"""

import tempfile

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

ITEMS, TASTES = 200, 10


def write_clicks(folder: str, rows: int = 40_000) -> None:
    rng = np.random.default_rng(0)
    tastes, items = rng.integers(0, TASTES, rows), rng.integers(0, ITEMS, rows)
    seen = [
        taste + TASTES * rng.integers(0, ITEMS // TASTES, rng.integers(1, 9)) for taste in tastes
    ]
    is_bot = rng.random(rows) < 0.2
    clicks = {
        "day": [f"2026-01-0{day}" for day in rng.integers(1, 8, rows)],
        "is_bot": is_bot,
        "seen": seen,
        "item": items,
        "clicked": (items % TASTES == tastes) | is_bot,
    }
    pq.write_to_dataset(pa.table(clicks), folder, partition_cols=["day"])


class Recommender(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = torch.nn.EmbeddingBag(ITEMS, 16, include_last_offset=True)
        self.items = torch.nn.Embedding(ITEMS, 16)
        self.bias = torch.nn.Parameter(torch.zeros(()))
        for weights in (self.history.weight, self.items.weight):
            torch.nn.init.normal_(weights, std=0.1)

    def forward(
        self,
        seen: torch.Tensor,
        seen_offsets: torch.Tensor,
        item: torch.Tensor,
        clicked: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and which rows it gets right."""
        scores = (self.history(seen, seen_offsets) * self.items(item)).sum(1) + self.bias
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, clicked)
        return loss, (scores > 0) == clicked


def open_loader(folder: str, days: pc.Expression) -> ad.Loader:
    return ad.Loader(
        folder,
        filter=days & ~pc.field("is_bot"),
        columns={
            "seen": ad.Output.ragged(),
            "item": "item",
            "clicked": ad.Output.column(dtype="float32"),
        },
        batch_size=256,
        shuffle=True,
        memory="1GiB",
        seed=0,
        convert=torch.from_dlpack,
    )


def main() -> None:
    torch.manual_seed(0)
    model, is_last_day = Recommender(), pc.field("day") == "2026-01-07"
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(folder)
        training = open_loader(folder, ~is_last_day)
        for _ in range(4):
            for batch in training:
                optimizer.zero_grad()
                model(**batch)[0].backward()
                optimizer.step()
        right = torch.cat([model(**batch)[1] for batch in open_loader(folder, is_last_day)])
    print(f"right on the last day: {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
