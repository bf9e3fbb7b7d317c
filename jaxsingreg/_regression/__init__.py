"""The closed-form estimator: rows to a triangle, and a triangle to a `Fit`."""
