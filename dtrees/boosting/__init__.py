"""The gradient boosting trainer."""
