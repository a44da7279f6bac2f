"""Validation of user inputs, and their conversion to row blocks in memory or on workers."""
