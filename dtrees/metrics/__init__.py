"""Evaluation metrics, computed from per-block summaries that merge exactly in any order."""
