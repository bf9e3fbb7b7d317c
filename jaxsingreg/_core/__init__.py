"""Primitives that everything else stands on. They import nothing from above."""
