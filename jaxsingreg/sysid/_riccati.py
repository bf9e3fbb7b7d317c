"""The covariance recursion of the Kalman filter, in square-root form.

With `x` the error of the predicted state and `e` standard normal, a step regresses
`z = (next state, outputs, state) = transition @ x + noise @ e` on the outputs. An output
that the others explain exactly is left out like a missing one, so nothing singular is
ever inverted. No data enter, only the pattern of missing outputs.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import apply, diagonal, gram, norm, or_one, pad_to, product, transpose
from .._core.batching import where_needed
from .._core.factor import identity, solve_upper, triangle
from .._core.rank import prefer_earlier, reveal
from ._walk import Taken

# Without pivoting, a diagonal entry can overstate its direction by about this much.
_CLEARLY_ABOVE = 1000
_SETTLED_IN_EPS = 4
# The shortcut loses the square of a pivot's share of its terms: three digits at most.
LEAST_SHARE = 1 / 32


class System(NamedTuple):
    """The matrices of `z`, and `start`, where `start'start` is the first covariance.

    Attributes
    ----------
    feedback, level
        If given, the system is that of the errors of another filter, whose gains at
        each step are `feedback` and whose outputs carry white errors of size `level`.
        Those are the first columns of `noise`.
    """

    transition: Array
    noise: Array
    start: Array
    feedback: Array | None = None
    level: Array | None = None


def matrices_of(system: System, gain: Array | None) -> tuple[Array, Array]:
    """The transition and the noise of the step whose feedback is `gain`."""
    if gain is None or system.level is None:
        return system.transition, system.noise
    seen = output_rows(system.transition, gain.shape[1])
    misread = pad_to(gain * system.level[None], *system.noise.shape[:2])
    return system.transition - product(gain, seen), system.noise - misread


def output_rows(a: Array, outputs: int) -> Array:
    """The rows of the outputs, among those of `z`."""
    states = (len(a) - outputs) // 2
    return a[states : states + outputs]


def corrected(gain: Array, correction: Array | None) -> Array:
    """`gain`, plus `correction` applied to what it leaves of the outputs."""
    if correction is None:
        return gain
    return gain + correction - product(correction, output_rows(gain, gain.shape[1]))


class Steps(NamedTuple):
    """What each step finds, time first.

    Attributes
    ----------
    gain
        The regression of `z` on the outputs used. Other columns are zero.
    whitener
        Triangular `W`, where `W W'` inverts the covariance of the outputs used.
    output_cov
        The covariance of all the innovations.
    prior_cov, state_cov
        The covariance of the state's error before and after the step's outputs.
    last_cov
        That of the state after the last step. It has no time axis.
    """

    gain: Array
    whitener: Array
    output_cov: Array
    prior_cov: Array
    state_cov: Array
    last_cov: Any = None


def eliminate(outputs: Array, used: Array, rest: Array) -> Array:
    """The triangle of the columns `[outputs rest]`, in which only `used` outputs explain."""
    # An unused output is replaced by noise of its own, which explains nothing.
    given = jnp.concatenate([jnp.where(used[None], outputs, 0), rest], axis=1)
    spare = jnp.where(used[None], 0, identity(given, len(used)))
    return triangle(jnp.concatenate([given, pad_to(spare, len(used), given.shape[1])]))


def unchanged(new: Array, old: Array) -> Array:
    """Whether two factors, in units of their terms, give one covariance to rounding."""
    size, rounding = norm(old), _SETTLED_IN_EPS * jnp.finfo(old.dtype).eps / 2
    return (jnp.abs(gram(new) - gram(old)) <= rounding * (size[:, None] + size[None])).all((0, 1))


def step(
    transition: Array, noise: Array, factor: Array, observed: Array, rtol: Array | None
) -> Taken:
    """Find a step's `Steps` and the outputs it used, from the `factor` of its prior. In lanes.

    Without `rtol` the observed outputs are known to have full rank.
    """
    n, p = len(factor), len(observed)
    # Each column is measured against the terms that make it up, whatever its units.
    unit = or_one(apply(jnp.abs(transition), norm(factor)) + norm(transpose(noise)))
    rows = jnp.concatenate([product(factor, transpose(transition)), transpose(noise)]) / unit[None]
    outputs = rows[:, n : n + p]

    upper, used = eliminate(outputs, observed, rows), observed
    if rtol is not None:

        def independent() -> tuple[Array, Array]:
            scaled = outputs * (prefer_earlier(p, rows.dtype) / rtol[None])[None]
            pivoted, _ = reveal(jnp.where(observed[None], scaled, 0), p)
            used = pivoted.position < pivoted.rank[None]
            return eliminate(outputs, used, rows), used

        upper, used = where_needed(_doubtful(upper[:p], rtol[None]), independent, (upper, used))

    right = jnp.concatenate([upper[:p, p:], identity(rows, p)], axis=1)
    solved = jnp.where(used[:, None], solve_upper(upper[:p, :p], right), 0)
    coef, whitener = jnp.split(solved, [len(unit)], axis=1)
    remainder = upper[p : p + n, p : p + n]
    if rtol is not None and n:
        # Rounding left in a state that is now known would later pass for noise.
        floor = rtol[None] * (1 + jnp.abs(coef[:, :n]).sum(0))
        rough = remainder
        remainder = where_needed(
            _doubtful(rough, floor),
            lambda: reveal(rough / floor[None], n)[0].rows * floor[None],
            rough,
        )

    settled = unchanged(remainder, factor / unit[None, :n])
    output_unit = unit[n : n + p]
    found = Steps(
        gain=transpose(coef / output_unit[:, None] * unit[None]),
        whitener=jnp.where(used[None], whitener / output_unit[:, None], 0),
        output_cov=gram(outputs * output_unit[None]),
        prior_cov=gram(factor),
        state_cov=gram(upper[p:, 2 * p + n :] * unit[None, n + p :]),
    )
    # The shortcut judges itself, on terms that are smaller than these by up to sqrt(n).
    promising = jnp.abs(diagonal(upper[: p + n])) > LEAST_SHARE / (n + 1) ** 0.5
    return Taken(
        found=(found, used),
        state=jnp.where(settled[None, None], factor, remainder * unit[None, :n]),
        settled=settled,
        easy=(promising.all(0) & (used == observed).all(0)),
    )


def _doubtful(upper: Array, floor: Array) -> Array:
    return (jnp.abs(diagonal(upper)) < _CLEARLY_ABOVE * floor).any(0)
