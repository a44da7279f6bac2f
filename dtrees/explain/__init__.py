"""SHAP values, feature importances, partial dependence, rules and plots of a fitted ensemble."""
