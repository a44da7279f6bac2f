"""Initialization that the fork server runs once for all processes of the test clusters."""

import gc
import importlib

import dask

from tests.integration import fits

for name in (
    "pytest",
    "tornado.platform.asyncio",
    "distributed.http.scheduler.info",
    "dtrees.data.dask_executor",
    "dtrees.data.dataset_blocks",
    "dtrees.data.file_blocks",
    "dtrees.data.ingest",
    "dtrees.estimators.adaboost",
    "dtrees.estimators.forests",
    "dtrees_cluster.remote",
    "tests.integration.probes",
):
    importlib.import_module(name)
fits.get_expected_model()  # Loads the kernels.
dask.config.set({"distributed.worker.profile.enabled": False})
gc.freeze()  # Otherwise the first full collection in a fork copies every page.
