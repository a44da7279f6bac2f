"""scikit-learn classes, which check parameters and call a trainer."""
