"""Readers for text formats: CSV, JSON Lines and LibSVM."""
