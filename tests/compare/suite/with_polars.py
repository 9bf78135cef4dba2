"""Runs queries in polars, and prints a digest of each result. All sums are exact in any order."""

import hashlib

import polars as pl


def show(name, frame):
    text = frame.sort(frame.columns).write_csv()
    print(name, f"{frame.shape} {hashlib.md5(text.encode()).hexdigest()}", sep="\t")


def table(rows):
    n = pl.int_range(rows)
    return pl.select(
        n=n,
        key=n * 7919 % 101,
        value=pl.when(n % 13 > 0).then(n * 104729 % 1000),
        quarter=(n % 4001) / 4,
        word=pl.format("w{}x{}", n * 31 % 997, n % 7),
    )


value, word = pl.col("value"), pl.col("word")
# Small and large inputs take different paths.
for rows in [100, 5_000, 100_000]:
    frame = table(rows)
    names = frame.group_by("key").agg(name=word.max())
    queries = {
        "sum_by_parity": frame.group_by(pl.col("n") % 2).agg(value.sum()),
        "group": frame.group_by("key").agg(
            pl.len(), pl.col("quarter").sum(), low=value.min(), middle=value.median()
        ),
        "group_by_text": frame.group_by("word").agg(value.sum(), pl.col("key").n_unique()),
        "join": frame.join(names, on="key").select("n", "name"),
        "filter": frame.filter(value > 500, word.str.contains(r"[37]x[0-3]")),
        "window": frame.select("n", value.cum_sum().over("key"), rank=value.rank("dense")),
        "rolling": frame.select("n", value.fill_null(0).rolling_max(17)),
        "sort": frame.sort("word", "n").with_row_index().select("index", "n"),
        "gather": frame.select("n", value.gather(pl.col("n") * 17 % rows)),
        "text": frame.select(word.str.to_uppercase().str.replace("X", "-")).unique(),
    }
    frame.write_csv(f"{rows}.csv")
    frame.write_parquet("/tmp/frame.parquet")
    queries["csv"] = pl.read_csv(f"{rows}.csv")
    stream = pl.scan_parquet("/tmp/frame.parquet").group_by("key").agg(value.sum())
    queries["parquet"] = stream.collect(engine="streaming")
    for name, result in queries.items():
        show(f"{rows}.{name}", result)
