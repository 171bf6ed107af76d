"""Solvers: arrays in, a solution and its `FitInfo` out. They know no model."""
