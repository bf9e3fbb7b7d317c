import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxsingreg as jsr

from .helpers import close, cpu_mesh, member, system, textbook


def assert_members_right(fits, x, y, rank, indices):
    for index in indices:
        fit = member(fits, index)
        assert (fit.rank, fit.status) == (rank, 0)
        expected = textbook(x[index], y[index], rank)
        for actual, right in zip((fit.coef, fit.cov, fit.nll), expected, strict=True):
            close(actual, right, 1e-10)


@pytest.mark.optimised
@pytest.mark.parametrize("shape", [(251, 12, 3, 2), (127, 110, 5, 5)])
def test_bad_members_leave_the_rest_untouched(shape):
    batch, *sizes = shape
    x, y = system(0, *sizes, 1, (batch,))
    clean = jax.vmap(jsr.fit)(x, y)
    assert_members_right(clean, x, y, 1, range(batch))

    x[3, 2, 0], y[60, 0, 1], y[-1, -1, -1], x[4, :, 1] = np.nan, np.inf, -np.inf, 0
    fits = jax.vmap(jsr.fit)(x, y)
    bad = [3, 60, batch - 1]
    untouched = np.setdiff1d(np.arange(batch), [*bad, 4])
    jax.tree.map(np.testing.assert_array_equal, member(fits, untouched), member(clean, untouched))
    assert_members_right(fits, x, y, 1 + (sizes[2] > 1), [4])
    failed = member(fits, bad)
    assert (failed.status == jsr.Status.NONFINITE).all()
    assert all(np.isnan(a).all() for a in jax.tree.leaves(failed) if a.dtype.kind == "f")
    with pytest.raises(ValueError, match=rf"NONFINITE in 3 of {batch} .*\(3, 60, {batch - 1}\)"):
        fits.check()


def test_bad_weights_and_infinities_in_jax_arrays():
    x, y = system(0, 3, 3, 3, 3, (4,))
    weights = np.ones((4, 3))
    weights[0, 1], weights[1, 2], x[2, 0, 0] = -1, np.nan, np.inf
    fits = jax.vmap(lambda x, y, w: jsr.fit(x, y, weights=w, rank=0))(x, y, weights)
    assert (np.asarray(fits.status) == jsr.Status.NONFINITE).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("rows", [60, 2900])
def test_shared_design(rows):
    x, _ = system(1, rows, 4, 4, 2, (1,))
    x[0, :, 3] = x[0, :, 0]
    y = x + system(2, rows, 0, 4, 2, (20,))[1]
    fits = jax.vmap(jsr.fit, (None, 0))(x[0], y)
    assert (fits.x_rank == 3).all()
    assert_members_right(fits, x[[0] * 20], y, 2, range(20))


def test_nested_maps_with_other_axes():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((13, 10, 2)), rng.standard_normal((10, 2, 11))
    fits = jax.vmap(jax.vmap(jsr.fit, (None, 2)), (0, None))(x, y)
    xs = np.broadcast_to(x[:, None], (13, 11, 10, 2))
    ys = np.broadcast_to(np.moveaxis(y, 2, 0), (13, 11, 10, 2))
    assert_members_right(fits, xs, ys, 2, np.ndindex(13, 11))
    close(fits.noise.entropy() * 10, fits.nll)
    close(fits.noise.cov, fits.cov)
    with pytest.raises(ValueError, match="vmap"):
        fits.predict(x[0])


def test_batch_sharded_over_an_explicit_mesh():
    x, y = system(0, 12, 2, 3, 2, (8,))
    sharding = NamedSharding(cpu_mesh(4), PartitionSpec("a"))
    fits = jax.vmap(jsr.fit)(*jax.device_put((x, y), sharding))
    assert fits.nll.sharding.is_equivalent_to(sharding, 1)
    assert_members_right(fits, x, y, 2, range(8))
    with pytest.raises(ValueError, match="mesh="):
        jsr.fit(jax.device_put(x[0], sharding), y[0])


def test_empty_batch():
    assert jax.vmap(jsr.fit)(np.ones((0, 5, 2)), np.ones((0, 5, 3))).coef.shape == (0, 3, 2)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("shape", "options"), [((300, 16, 3, 2), {}), ((2, 3000, 20, 18), {"rank": 3})]
)
def test_lowers_for_devices_at_full_precision(platform, shape, options):
    def everything(x, y):
        fit = jsr.fit(x, y, intercept=True, **options)
        normal = jsr.SingularNormal(fit.intercept, fit.cov)
        matrix = jsr.SingularMatrixNormal(0.0, fit.cov, fit.cov)
        key = jax.random.key(0)
        values = (
            fit,
            fit.predict(x),
            jsr.nll(fit.coef, fit.noise, x, y),
            normal.log_prob(normal.sample(key)),
            matrix.log_prob(matrix.sample(key)),
        )
        return sum(a.sum() for a in jax.tree.leaves(values) if a.dtype == x.dtype)

    batch, rows, n, p = shape
    data = [jax.ShapeDtypeStruct((batch, rows, columns), "float32") for columns in (n, p)]
    program = jax.jit(jax.vmap(jax.value_and_grad(everything, (0, 1))))
    with jax.enable_x64(False):
        text = jax.export.export(program, platforms=[platform])(*data).mlir_module()
    products = [line for line in text.splitlines() if "dot_general" in line and "stablehlo" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "lapack" not in text


def test_calls_compile_once(caplog):
    fit = functools.partial(jsr.fit, intercept=True)
    fit(*system(0, 9, 2, 2, 1), rank=1, resolution=0.1)
    with jax.log_compiles():
        fit(*system(1, 9, 2, 2, 1), rank=2, resolution=[0.5, 0.2])
    assert not caplog.records
