"""Prediction and evaluation over any input, locally or on Dask workers."""
