"""Adapters that run a BenchmarkConfig through each library's fastest standard API.

Libraries are imported inside methods, so that a process loads only the one that it measures.
"""
