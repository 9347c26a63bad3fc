"""Frames and formulas, turned into named columns of numbers."""
