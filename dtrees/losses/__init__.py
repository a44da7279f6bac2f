"""Loss functions for gradient boosting."""
