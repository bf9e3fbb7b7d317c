"""Derivatives against finite differences along paths that keep the ranks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsingreg as jsr

from .helpers import close, system

ROWS, N, P = 14, 4, 4


def differences(function, step=2e-3):
    """First and second derivatives at 0, with error of order step⁴."""
    values = [function(step * k) for k in (-2, -1, 0, 1, 2)]

    def combine(weights, divisor):
        return jax.tree.map(lambda *v: np.tensordot(weights, np.array(v), 1) / divisor, *values)

    return combine([1, -8, 0, 8, -1], 12 * step), combine([-1, 16, -30, 16, -1], 12 * step**2)


def forward(function):
    return lambda t, *args: jax.jvp(lambda t: function(t, *args), (t,), (jnp.ones_like(t),))[1]


def assert_trees_close(actual, expected, tolerance):
    for name in expected:
        size = max(np.abs(expected[name]).max(), 1)
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance * size, err_msg=name)


def path(x_rank, rank, seed=0, tied=False):
    """Pairs of a start and a direction for the factors of the data."""
    rng = np.random.default_rng(seed)
    shapes = [(ROWS, N), (N, N), (N, P), (ROWS, P), (P, P)]
    scores, mixing, coef, noise, factor = (rng.standard_normal((2, *s)) for s in shapes)
    weights = np.stack([rng.uniform(1, 2, ROWS), rng.standard_normal(ROWS)])
    if tied:
        basis = np.linalg.qr(np.hstack([np.ones((ROWS, 1)), scores[0], noise[0]]))[0]
        scores[0], noise[0] = 3 * basis[:, 1 : N + 1], 3 * basis[:, N + 1 :]
        mixing[0], factor[0], weights[0] = np.linalg.qr(mixing[0])[0], np.linalg.qr(factor[0])[0], 1
    mixing[:, x_rank:], factor[:, rank:] = 0, 0
    return [
        part * [[1], [0.3]] if part.ndim == 2 else part * [[[1]], [[0.3]]]
        for part in (scores, mixing, coef, noise, factor, weights)
    ]


def data_at(t, parts):
    scores, mixing, coef, noise, factor, weights = (a[0] + t * a[1] for a in parts)
    x = scores @ mixing
    return x, x @ coef + noise @ factor, weights


def invariants(t, parts, **options):
    x, y, weights = data_at(t, parts)
    fit = jsr.fit(x, y, weights=weights, intercept=True, **options)
    return {
        **{name: getattr(fit, name) for name in ("coef", "intercept", "cov", "nobs", "nll")},
        "factor": fit.cov_factor @ fit.cov_factor.T,
        "support": fit.support @ fit.support.T,
        "relations": fit.relations.T @ fit.relations,
        "null space": fit.coef_null_space.T @ fit.coef_null_space,
        "spectrum": jnp.log(jnp.where(fit.spectrum > 20, fit.spectrum, 1)),
    }


@functools.cache
def compiled(truncation):
    function = functools.partial(invariants, **dict(truncation))

    def total(t, parts):
        return sum(jnp.sin(a).sum() for k, a in function(t, parts).items() if k != "spectrum")

    def orders(t, parts):
        first, second = jax.jvp(lambda t: forward(function)(t, parts), (t,), (1.0,))
        return first, second

    return jax.jit(function), jax.jit(orders), jax.jit(jax.grad(jax.grad(total)))


@pytest.mark.parametrize(
    ("truncation", "x_rank", "rank", "tied"),
    [
        ((), 4, 4, False),
        ((), 4, 1, False),
        ((), 2, 2, False),
        ((), 0, 0, False),
        ((), 3, 2, True),
        ((("rank", 2),), 4, 4, False),
        ((("rank", 2),), 2, 3, False),
        ((("rank", 2),), 4, 1, False),
    ],
)
def test_every_output_to_second_order(truncation, x_rank, rank, tied):
    parts = path(x_rank, rank, tied=tied)
    function, orders, reverse = compiled(truncation)
    first, second = differences(lambda t: function(t, parts))
    actual = orders(0.0, parts)
    assert_trees_close(actual[0], first, 1e-7)
    assert_trees_close(actual[1], second, 1e-6)
    if not truncation:
        values = function(0.0, parts)
        expected = sum(
            (np.cos(a) * second[k] - np.sin(a) * first[k] ** 2).sum()
            for k, a in values.items()
            if k != "spectrum"
        )
        close(reverse(0.0, parts) - expected, 0, 1e-5 * max(abs(expected), 1))


def test_truncation_by_resolution_with_ties_on_both_sides():
    parts = path(4, 4, tied=True)
    parts[4][0] *= np.array([[5], [5], [0.1], [0.1]])

    def outputs(t):
        fit = jsr.fit(*data_at(t, parts)[:2], resolution=1.0)
        return jnp.sin(fit.cov).sum() + fit.nll + (fit.spectrum[:2] ** 2).sum() / 100

    first, second = differences(jax.jit(outputs))
    close(jax.jit(jax.value_and_grad(jax.grad(outputs)))(0.0), [first, second], 1e-6)


def test_tied_singular_values():
    x, y = jnp.array([[1.0, 1], [1, -1], [1, 1], [1, -1]]), jnp.array([1.0, 2, 3, 5])

    def total(x):
        return jsr.fit(x, y).coef.sum()

    expected = [[-1.625, 0.125], [-0.375, -0.375], [-1.125, 0.625], [0.375, 0.375]]
    close(jax.grad(total)(x), expected)
    by_normal_equations = jax.hessian(lambda x: jnp.linalg.solve(x.T @ x, x.T @ y).sum())
    close(jax.jit(jax.hessian(total))(x), jax.jit(by_normal_equations)(x))


def test_zero_columns():
    t = np.arange(1.0, 5)
    close(jax.grad(lambda a: jsr.fit(jnp.outer(t, a * np.eye(3)[0]), 2 * t).coef[0, 0])(1.0), -2)


def test_several_zero_directions():
    def log_prob(a):
        return jsr.SingularNormal(0, a * np.diag([1.0, 0, 0])).log_prob([1, 0, 0])

    close(jax.value_and_grad(log_prob)(2.0), [-0.25 - np.log(4 * np.pi) / 2, -0.125])


def test_distributions_at_tied_variances():
    rng = np.random.default_rng(0)
    start = np.linalg.qr(rng.standard_normal((4, 4)))[0][:, :2]
    direction, scores, x = (rng.standard_normal(s) for s in ((4, 2), (5, 2), (5, 3)))
    coef, key = rng.standard_normal((4, 3)), jax.random.key(0)

    def outputs(t):
        factor, mean = start + 0.3 * t * direction, t * direction[:, 0]
        cov, z = factor @ factor.T, mean[None] + (1 + t) * scores @ factor.T
        normal = jsr.SingularNormal(mean, cov)
        factored = jsr.SingularNormal.from_factor(mean, jnp.hstack([factor, factor]))
        weights, y = 1 + t * x[:, 0], z + x @ (t * coef).T
        return {
            "log_prob": normal.log_prob(z),
            "entropy": normal.entropy(),
            "sample": normal.sample(key, 3),
            "distance": normal.distance(coef[:, 0]),
            "factored": factored.log_prob(z),
            "nll": jsr.nll(t * coef, normal, x, y, weights=weights),
        }

    first, second = differences(jax.jit(outputs))
    both = jax.jit(lambda t: jax.jvp(jax.jacrev(outputs), (t,), (1.0,)))(0.0)
    assert_trees_close(both[0], first, 1e-8)
    assert_trees_close(both[1], second, 1e-7)


def test_truncated_logpdet():
    rng = np.random.default_rng(0)
    basis, direction = np.linalg.qr(rng.standard_normal((4, 4)))[0], rng.standard_normal((4, 4))

    def cov(t):
        return basis * np.array([3, 3, 1, 1]) @ basis.T + t * (direction + direction.T) / 10

    expected = differences(lambda t: np.log(np.linalg.eigvalsh(cov(t))[2:]).sum())
    actual = jax.jit(jax.value_and_grad(jax.grad(lambda t: jsr.logpdet(cov(t), rank=2))))(0.0)
    close(actual, expected, 1e-7)


def profile(x, y):
    return jsr.fit(x, y).nll


def expected_gradient(x, y):
    coef = np.linalg.lstsq(x, y)[0]
    residuals = y - x @ coef
    in_y = len(y) * np.linalg.pinv(residuals, rtol=1e-8).T
    return -in_y @ coef.T, in_y


@jax.jit
def gradient_and_curvature(x, y, dy):
    return jax.jvp(lambda y: jax.grad(profile, (0, 1))(x, y), (y,), (dy,))


@pytest.mark.optimised
@pytest.mark.parametrize("x_unit", [1e-15, 1e15])
@pytest.mark.parametrize("y_unit", [1e-15, 1e15])
def test_extreme_scales_in_float32(x_unit, y_unit):
    x, y = system(0, ROWS, 2, 3, 2)
    scaled = [(a * unit).astype("f4") for a, unit in ((x, x_unit), (y, y_unit), (y, y_unit))]
    gradient, change = jax.tree.map(np.float64, gradient_and_curvature(*scaled))
    in_x, in_y = expected_gradient(x, y)
    close(gradient[0] * x_unit, in_x, 1e-4)
    close(gradient[1] * y_unit, in_y, 1e-4)
    close(change[0] * x_unit, 0, 1e-3)
    close(change[1] * y_unit, -in_y, 1e-4)


def through_scan(function):
    return lambda x, y: jax.lax.scan(lambda s, a: (s + function(*a), None), 0.0, (x, y))[0]


@pytest.mark.parametrize(
    "gradient",
    [
        jax.vmap(jax.grad(profile, (0, 1))),
        jax.grad(lambda x, y: jnp.nansum(jax.vmap(profile)(x, y)), (0, 1)),
        jax.grad(through_scan(jax.checkpoint(profile)), (0, 1)),
    ],
    ids=["vmap(grad)", "grad(vmap)", "scan(checkpoint)"],
)
def test_transformations_with_a_failed_member(gradient):
    x, y = system(0, ROWS, 2, 3, 2, (20,))
    x[3, 0, 0], y[4, 1, 1] = np.nan, np.inf
    in_x, in_y = jax.jit(gradient)(x, y)
    assert not in_x[3:5].any()
    assert not in_y[3:5].any()
    for index in (0, 2, 5, 19):
        expected = expected_gradient(x[index], y[index])
        close(in_x[index], expected[0], 1e-10)
        close(in_y[index], expected[1], 1e-10)


def test_failed_member_leaves_a_shared_parameter_alone():
    x, y = system(0, ROWS, 2, 3, 2, (3,))
    y[1, 0, 0] = np.nan

    def loss(shift, x, y):
        return jnp.nansum(jax.vmap(profile)(x, y + shift * x[..., :1] ** 2))

    both = jax.jit(jax.value_and_grad(jax.grad(loss)))
    with_failure = both(0.5, x, y)
    y[1] = 0
    x[1] = 0
    close(with_failure, both(0.5, x, y))


def test_hessian_through_a_loop_is_right_or_raises():
    x, y = system(0, ROWS, 2, 3, 2, (2,))
    # Scaling y by a adds N·rank·ln a to each likelihood.
    hessian = jax.jit(jax.hessian(lambda a: through_scan(profile)(x, a * y)))
    if jax.__version_info__ < (0, 12):
        with pytest.raises(NotImplementedError, match="Upgrade to JAX"):
            hessian(1.0)
    else:
        close(hessian(1.0), -2 * ROWS * 2)


def test_wide_designs_hold_nothing_square_and_differentiate():
    x, y = system(0, 5, 40, 2, 1)
    dx, dy = system(1, 5, 40, 2, 1)
    assert max(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(jsr.fit, x, y))) <= x.size

    def ours(t):
        fit = jsr.fit(x + t * dx, y + t * dy, intercept=True)
        return fit.coef, fit.coef_null_space.T @ fit.coef_null_space

    def by_pinv(t):
        centred = x - x.mean(0) + t * (dx - dx.mean(0))
        inverse = np.linalg.pinv(centred, 1e-10)
        return (inverse @ (y + t * dy)).T, np.eye(40) - inverse @ centred

    values, slopes = jax.jit(lambda t: jax.jvp(ours, (t,), (1.0,)))(0.0)
    for i in range(2):
        close(values[i], by_pinv(0)[i])
        close(slopes[i], (by_pinv(1e-6)[i] - by_pinv(-1e-6)[i]) / 2e-6, 1e-7)
