"""Kill a Dask worker during a fit, and check that the model equals that of a local fit."""

import os
import tempfile
from pathlib import Path

import psutil
from clicks import write_clicks
from distributed import Client, LocalCluster

import dtrees

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def main(n_rows: int = 1_000_000, n_rounds: int = 40) -> None:
    with tempfile.TemporaryDirectory() as directory:
        files = write_clicks(Path(directory, "files"), n_rows)
        model = dtrees.GradientBoostingClassifier(n_estimators=n_rounds)
        local_trees = model.fit(files, "clicked", drop=["id"]).ensemble_.trees

        with LocalCluster(n_workers=2, **LOOPBACK) as cluster, Client(cluster) as client:
            worker_process = psutil.Process(client.submit(os.getpid).result())

            def kill_worker_halfway(progress) -> None:
                if progress.round == n_rounds // 2:
                    print(f"Killing a worker after round {progress.round}")
                    worker_process.kill()

            model.set_params(callbacks=[kill_worker_halfway])
            model.fit(files, "clicked", drop=["id"], client=client)

    print(f"Trees equal those of the local fit: {model.ensemble_.trees == local_trees}")


if __name__ == "__main__":
    main()
