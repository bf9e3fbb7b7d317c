"""Hypothesis tests, restricted fits and comparisons of fits."""
