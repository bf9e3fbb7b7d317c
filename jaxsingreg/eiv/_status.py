"""What can be wrong with an errors-in-variables result, and what to do about it."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from .._core.results import Flagged


class Status(enum.IntFlag):
    """The flags in a result's `status`. Test one with `result.status & Status.NOT_UNIQUE`."""

    OK = 0
    INVALID = 1
    """An input is not finite, or a covariance or weight is not symmetric and semidefinite."""
    DEPENDENT = 2
    """The relations or directions given are linearly dependent."""
    OUT_OF_RANGE = 4
    """A corank or an index is out of range, or an index is repeated."""
    NOT_UNIQUE = 8
    """Several solutions are equally good."""
    NO_SOLUTION = 16
    """No relations of least cost can be solved for `y`."""
    SINGULAR = 32
    """The Frisch scheme was given a singular covariance."""


ADVICE = {
    Status.INVALID: (
        "an input is not finite, or a covariance or weight is not symmetric and positive "
        "semidefinite. Pass this member as a NumPy array to learn which."
    ),
    Status.DEPENDENT: "the rows given are linearly dependent. Remove the redundant ones.",
    Status.OUT_OF_RANGE: (
        "the corank must lie between 1 and n - 1, and indices must be distinct and below n."
    ),
    Status.NOT_UNIQUE: (
        "several solutions are equally good, because eigenvalues tie across the cut or exact "
        "columns are collinear. Change the corank or the weights, or remove a column."
    ),
    Status.NO_SOLUTION: (
        "the relations that fit best cannot be solved for y. Remove collinear or irrelevant "
        "columns of x, and allow noise in at least as many columns as y has."
    ),
    Status.SINGULAR: (
        "cov is singular, but the Frisch scheme needs its inverse. Remove one variable from "
        "each exact relation (the rows of principal(cov, 1).relations), or use float64."
    ),
}


class Checked(Flagged):
    """A result whose status holds these flags."""

    status: Int[Array, "*batch"]
    _advice = ADVICE


def first_flag(*flags: tuple[Any, Status]) -> Array:
    """The first flag whose condition holds: later ones would only be its consequences."""
    status = jnp.int32(0)
    for raised, flag in reversed(flags):
        status = jnp.where(raised, jnp.int32(flag), status)
    return status
