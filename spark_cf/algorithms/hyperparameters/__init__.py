"""Selection of the hyperparameters that the user left unset, on a holdout of the training data."""
