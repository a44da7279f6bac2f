"""Readers that convert files and in-memory tables to Arrow batches of canonical types."""
