"""Train, evaluate, save and predict on a Dask cluster, with Parquet input and output.

The job in `train_and_predict` is seven statements, including its two imports.
"""

import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from clicks import SITES, make_clicks, write_clicks
from distributed import Client, LocalCluster

import dtrees


def train_and_predict(scheduler_address: str, train: Path, test: Path, unlabeled: Path) -> None:
    with Client(scheduler_address):
        # Without n_estimators, early stopping selects the number of rounds.
        model = dtrees.GradientBoostingClassifier().fit(train, "clicked", drop="id")
        print(model.evaluate(test, "clicked")["roc_auc"], model.importances().to_pandas(), sep="\n")
        model.save("clicks.dtrees")
        model.predict_to(unlabeled, "scores.parquet", keep="id", overwrite=True)


def main(n_rows: int = 500_000) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
    ):
        train, test = Path(directory, "train"), Path(directory, "test")
        unlabeled = Path(directory, "unlabeled.parquet")
        write_clicks(train, n_rows)
        write_clicks(test, n_rows // 5, first_seed=1000)
        # The unlabeled file has its columns in reverse order, and an unseen category of `site`.
        table = make_clicks(n_rows // 5, 2000, [*SITES, "a new site"]).drop_columns("clicked")
        pq.write_table(table.select(table.column_names[::-1]), unlabeled)
        train_and_predict(cluster.scheduler_address, train, test, unlabeled)
    print("Wrote clicks.dtrees and scores.parquet")


if __name__ == "__main__":
    main()
