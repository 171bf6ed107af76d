"""Choosing models and hyperparameters: folds, metrics, searches and gradient descent."""
