"""The trainers of single trees, forests and AdaBoost."""
