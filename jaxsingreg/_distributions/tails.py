"""Tail probabilities of F and quantiles of t, which JAX lacks."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln, ndtri

from .._core.batching import run_kernel
from .._core.tangents import carried_by

_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_STIRLING_FROM = 10
_MOST_TERMS = 2000
_NEWTON_STEPS = 6
_QUANTILE_CHUNK = 2**14


def f_tail(f: Array, df1: Array, df2: Array) -> Array:
    """`P(F > f)`, elementwise. NaN unless the degrees of freedom are positive."""
    f, df1, df2 = jnp.broadcast_arrays(f, df1, df2)
    valid = (df1 > 0) & (df2 > 0) & ~jnp.isnan(f)
    inside = valid & (f > 0) & jnp.isfinite(f * df1 / df2)
    f_safe, df1, df2 = (jnp.where(inside, a, 1) for a in (f, df1, df2))
    tail = jnp.exp(_log_tail(f_safe * df1 / df2, df2 / 2, df1 / 2))
    return jnp.where(inside, tail, jnp.where(valid, (f <= 0).astype(f.dtype), jnp.nan))


def _log_beta(a: Array, b: Array) -> Array:
    # The betaln of jax 0.10 is right to seven digits only.
    small, large = jnp.minimum(a, b), jnp.maximum(a, b)
    both = jnp.stack([large, large + small])
    series = jnp.polyval(jnp.array(_STIRLING, a.dtype), 1 / both**2) / both
    stirling = small * (1 - jnp.log(both[1])) - (large - 0.5) * jnp.log1p(small / large)
    logs = gammaln(jnp.stack([small, *both]))
    ratio = jnp.where(large < _STIRLING_FROM, logs[1] - logs[2], stirling + series[0] - series[1])
    return logs[0] + ratio


def _log_kernel(odds: Array, a: Array, b: Array) -> Array:
    """`ln(x^a (1 - x)^b / B(a, b))` at `x = 1 / (1 + odds)`."""
    return -a * jnp.log1p(odds) - b * jnp.log1p(1 / odds) - _log_beta(a, b)


def _log_beta_cdf(odds: Array, a: Array, b: Array) -> Array:
    # jax.scipy.special.betainc sees only x, whose distance from 1 is lost in float32 once
    # there are thousands of rows. This fraction (DiDonato and Morris) takes both.
    kernel, x, y = _log_kernel(odds, a, b), 1 / (1 + odds), odds / (1 + odds)
    mirrored = y * (a + 1) < x * (b + 1)
    a, b, x, y = (jnp.where(mirrored, *pair) for pair in ((b, a), (a, b), (y, x), (x, y)))
    lead = a * y - b * x + 1

    def add_term(state: tuple[Array, ...]) -> tuple[Array, ...]:
        m, ratio, change, bound, total = state
        near = a + 2 * m - 1
        common = (a + m - 1) / near * ((a + b + m - 1) / near * x) * m * x
        below = m + m * (b - m) * x / near + (a + m) / (near + 2) * (lead + m * (2 - x))
        new_ratio = 1 / (below + common * (b - m) * ratio)
        gain = common * ratio * new_ratio
        change *= gain * (m - b)
        # A whole b ends the fraction early, but not its derivative.
        bound *= jnp.abs(gain) * jnp.maximum(jnp.abs(b - m), 1)
        return m + 1, new_ratio, change, bound, total + change

    def unfinished(state: tuple[Array, ...]) -> Array:
        m, _, _, bound, total = state
        return (m < _MOST_TERMS) & (bound > jnp.finfo(m.dtype).eps * total).any()

    first = (a + 1) / (a * lead)
    total = lax.while_loop(unfinished, add_term, (jnp.ones((), a.dtype), *[first] * 4))[-1]
    log_part = kernel + jnp.log(total)
    return jnp.where(mirrored, jnp.log1p(-jnp.exp(jnp.where(mirrored, log_part, -1))), log_part)


_log_tail = jax.custom_jvp(_log_beta_cdf)


@_log_tail.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The loop has no reverse mode, but the function is elementwise.
    def partial(direction: Array) -> Array:
        seeds = tuple(jnp.full_like(primals[0], direction[i]) for i in range(3))
        return jax.jvp(_log_beta_cdf, primals, seeds)[1]

    partials = jax.vmap(partial)(jnp.eye(3, dtype=primals[0].dtype))
    return _log_tail(*primals), (partials * jnp.stack(tangents)).sum(0)


def t_quantile(level: Array, dof: Array) -> Array:
    """The `t` with `P(|T| < t) = level`, for scalars. NaN unless `dof` is positive."""
    valid = (dof > 0) & (level > 0) & (level < 1)
    level, dof = jnp.where(valid, level, 0.5), jnp.where(valid, dof, 1)

    def kernel(level: Array, dof: Array) -> Array:
        level, dof = jnp.broadcast_arrays(level, dof)
        # A batch nearly always shares both.
        return lax.cond(
            ((level == level[:1]) & (dof == dof[:1])).all(),
            lambda: jnp.broadcast_to(_log_odds(level[:1], dof[:1]), dof.shape),
            lambda: _log_odds(level, dof),
        )

    root = run_kernel(kernel, level, dof, cpu_chunk=_QUANTILE_CHUNK)
    root = carried_by(root, _newton_step(root, level, dof))
    return jnp.where(valid, jnp.sqrt(dof) * jnp.exp(root / 2), jnp.nan)


def _newton_step(log_odds: Array, level: Array, dof: Array) -> Array:
    odds, a, b = jnp.exp(log_odds), dof / 2, jnp.full_like(dof, 0.5)
    log_tail = _log_tail(odds, a, b)
    return (log_tail - jnp.log1p(-level)) * jnp.exp(log_tail - _log_kernel(odds, a, b))


def _log_odds(level: Array, dof: Array) -> Array:
    """`ln(t² / dof)`, in which the log tail is concave, so that Newton's method is safe."""
    square = ndtri((1 - level) / 2) ** 2
    start = jnp.log(square / dof) + jnp.minimum((square + 1) / (2 * dof), square)
    return lax.fori_loop(0, _NEWTON_STEPS, lambda _, u: u + _newton_step(u, level, dof), start)
