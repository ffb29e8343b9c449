"""Model comparison with its HTML report, and hyperparameter search."""
