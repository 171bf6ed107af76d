"""Base classes, hyperparameter fields, statuses, input checks and linear algebra."""
