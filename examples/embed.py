"""Embeds a text column that has nulls, appends the vectors, and writes Parquet.

    pip install transformers torch pyarrow polars duckdb datasets
    python examples/embed.py

It downloads all-MiniLM-L6-v2 (90 MB). Polars, DuckDB and `datasets` then each search the file.
"""

import tempfile
from pathlib import Path

import arrow_device as ad
import datasets
import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The train leaves at noon.",
    None,
    "A kitten sleeps on the sofa.",
    "Bread needs yeast.",
    None,
]


class Embedder:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).eval()

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        """Vectors of length 1: the mean over each text's tokens."""
        tokens = pa.array(self.tokenizer(texts, truncation=True, max_length=256)["input_ids"])
        padded = ad.pad(tokens, multiple_of=8, fill=self.tokenizer.pad_token_id)
        ids, mask = map(torch.from_dlpack, padded)
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


def main(path: str) -> None:
    embed, table = Embedder(), pa.table({"text": TEXTS})
    vectors = embed(table["text"].fill_null("").to_pylist())
    # Polars' array functions and `datasets` refuse the default kind, Arrow's tensor type.
    column = ad.to_arrow(vectors, valid=table["text"].is_valid(), kind="fixed_size_list")
    pq.write_table(table.append_column("embedding", pa.array(column)), path)

    query = embed(["Where is the cat?"])[0]
    found = {}

    vector = pl.lit(query.tolist(), pl.Array(pl.Float32, len(query)))
    frame = pl.read_parquet(path).with_columns(score=(pl.col("embedding") * vector).arr.sum())
    found["Polars"] = frame.sort("score", descending=True, nulls_last=True)["text"][0]

    score = "array_inner_product(embedding::FLOAT[384], ?::FLOAT[384])"
    search = f"SELECT arg_max(text, {score}) FROM read_parquet(?)"
    found["DuckDB"] = duckdb.execute(search, [query.tolist(), path]).fetchall()[0][0]

    dataset = datasets.Dataset.from_parquet(path, cache_dir=str(Path(path).parent))
    rows = dataset.filter(lambda row: row["embedding"] is not None).with_format("torch")[:]
    found["datasets"] = rows["text"][(rows["embedding"] @ query).argmax()]

    values, valid = map(torch.from_dlpack, ad.to_masked(pq.read_table(path)["embedding"]))
    assert valid.tolist() == [text is not None for text in TEXTS]
    assert torch.equal(values[valid], vectors[valid])
    for reader, text in found.items():
        print(f"{reader}: {text}")
        assert "kitten" in text


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/embeddings.parquet")
