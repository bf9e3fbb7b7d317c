"""Minimise the likelihood by descent, as a check on the closed form."""
