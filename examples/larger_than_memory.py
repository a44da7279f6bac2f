"""Train, evaluate and predict with a memory budget that is a fraction of the data's size."""

import tempfile
from pathlib import Path

from clicks import write_clicks

import dtrees

MEMORY_BUDGET = "200MB"


def main(n_rows: int = 8_000_000) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        files = write_clicks(directory / "files", n_rows)
        n_bytes = sum(file.stat().st_size for file in files.iterdir())
        print(f"{n_bytes / 1e6:,.0f} MB of Parquet, with memory_budget={MEMORY_BUDGET}")

        dataset = dtrees.ingest(files, directory / "dataset", memory_budget=MEMORY_BUDGET)
        train, test = dataset.split(test_size=0.1)
        model = dtrees.GradientBoostingClassifier(n_estimators=50, memory_budget=MEMORY_BUDGET)
        model.fit(train, "clicked", drop=["id"])
        print(model.evaluate(test, "clicked"))
        n_predictions = model.predict_to(files, directory / "scores.parquet", keep=["id"])
        print(f"Wrote {n_predictions:,} predictions")


if __name__ == "__main__":
    main()
