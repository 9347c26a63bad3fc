"""Least squares for one model: from its rows to its statistics."""
