"""Follow rounding through the states that the filter takes as known. In lanes.

Where a state is uncertain, the filter corrects its errors. Where it is known, nothing
does, and an unstable zero of the noise model or an unstable pole multiplies them at every
step. Once they would show in an innovation, they become part of the state's covariance.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import norm, or_one, product, transpose
from .._core.factor import identity, triangle
from .._core.rank import default_cutoff
from ._riccati import Steps, eliminate, unchanged

# Errors that grow less than this are the data's own, however they compare with the noise.
_LEAST_GROWTH = 1000


class Drift(NamedTuple):
    """The factors of the next state's covariance and of the rounding that it leaves out.

    Attributes
    ----------
    admitted
        If rounding joined the covariance at this step, its size in the whitened
        innovations. Otherwise zero.
    """

    factor: Array
    hidden: Array
    admitted: Array
    settled: Array


def drift(
    transition: Array, errors: Array, found: Steps, implied: Array, factor: Array, hidden: Array
) -> Drift:
    """Take `hidden` through a step that adds `errors` to the next state and the outputs."""
    n, size = len(factor), len(errors)
    fresh = identity(errors, size) * errors[None]
    rows = jnp.concatenate([product(hidden, transpose(transition[:size])), fresh])
    whitened = norm(transpose(product(rows[:, n:], found.whitener)))
    total, direct = norm(whitened), norm(whitened[n:])
    shows = (total > default_cutoff(total.dtype) ** 0.25) & (total > _LEAST_GROWTH * direct)

    rows -= product(rows[:, n:], transpose(found.gain[:size]))
    unit = or_one(norm(rows))
    rows /= unit[None]
    # Exact relations reveal some of the errors, as they do to the second filter.
    later = eliminate(rows[:, n:], implied & (errors[n:] > 0), rows[:, :n])[size - n :, size - n :]
    settled = unchanged(later, hidden / unit[None, :n]) & ~shows
    later = jnp.where(settled[None, None], hidden, later * unit[None, :n])

    both = jnp.concatenate([factor, later])
    unit = or_one(norm(both))[None]
    return Drift(
        factor=jnp.where(shows[None, None], triangle(both / unit) * unit, factor),
        hidden=jnp.where(shows[None, None], 0, later),
        admitted=jnp.where(shows, total, 0),
        settled=settled,
    )
