"""`SufficientStats` and `fit(mesh=)` against one call on all the rows."""

import functools
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsingreg as jsr

from .helpers import close, cpu_mesh, system, textbook

from_data = functools.partial(jsr.SufficientStats.from_data, intercept=True)


def collinear(rows, offset=0.0):
    x, y = system(0, rows, 2, 3, 2)
    return np.column_stack([x, x.sum(1)]) + offset, y - offset


def assert_right(fit, x, y, tolerance=1e-12):
    x, y = np.asarray(x, float), np.asarray(y, float)
    centred = (x - x[0]) - (x - x[0]).mean(0)
    basis = np.linalg.svd(centred, full_matrices=False)[2][:2]
    coef, cov, nll = textbook(centred @ basis.T, (y - y[0]) - (y - y[0]).mean(0), 2)
    assert (fit.x_rank, fit.rank, fit.status, fit.nobs) == (3, 2, 0, len(x))
    close(fit.coef, coef @ basis, tolerance)
    close(fit.cov, cov, tolerance)
    close(fit.nll, nll, tolerance)
    close(fit.intercept, y.mean(0) - coef @ basis @ x.mean(0), 10 * tolerance + 1e-11)


@pytest.mark.usefixtures("x64_off")
@given(st.lists(st.integers(0, 16), min_size=2, max_size=90), st.randoms())
def test_chunks_of_any_size_in_any_order(sizes, random):
    x, y = collinear(sum(sizes) + 16, offset=1000.0)
    cuts = np.cumsum(sizes)
    parts = [from_data(a, b) for a, b in zip(np.split(x, cuts), np.split(y, cuts), strict=True)]
    while len(parts) > 1:
        first, second = (parts.pop(random.randrange(len(parts))) for _ in range(2))
        parts.append(first.merge(second))
    assert_right(parts[0].fit(), x, y, 1e-11)


def streamed(x, y):
    def add(stats, chunk):
        return stats.merge(from_data(*chunk)), None

    chunks = x.reshape(-1, 3, 3), y.reshape(-1, 3, 3)
    return jax.lax.scan(add, from_data(x[:0], y[:0]), chunks)[0].fit()


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"), [("f8", 0, 1e-13), ("f8", 1e9, 1e-7), ("f4", 300, 1e-4)]
)
def test_many_three_row_chunks_in_a_scan(dtype, offset, tolerance):
    x, y = (a.astype(dtype) for a in collinear(120_000, offset))
    assert_right(jax.jit(streamed)(x, y), x, y, tolerance)


@pytest.mark.usefixtures("x64_off")
def test_scan_over_numpy_rows_goes_on_in_float32():
    x, y = collinear(30)
    assert_right(streamed(x, y), x, y, 1e-5)


def test_derivatives_through_merges():
    x, y = system(1, 12, 3, 3, 3)

    def loss(fit_of):
        def at(t):
            fit = fit_of(x + t * y**2, y + t * x**2)
            return fit.nll + jnp.sin(fit.coef).sum() + fit.intercept.sum()

        return at

    def by_normal_equations(x, y):
        a, b = x - x.mean(0, keepdims=True), y - y.mean(0, keepdims=True)
        coef = jnp.linalg.solve(a.T @ a, a.T @ b)
        nll = 6 * jnp.linalg.slogdet((b - a @ coef).T @ (b - a @ coef))[1]
        return type(
            "Fit", (), {"nll": nll, "coef": coef, "intercept": y.mean(0) - x.mean(0) @ coef}
        )

    both = [jax.jit(jax.value_and_grad(jax.grad(loss(f)))) for f in (streamed, by_normal_equations)]
    if jax.__version_info__ < (0, 12):
        with pytest.raises(NotImplementedError, match="Upgrade to JAX"):
            both[0](0.0)
        close(jax.jit(jax.grad(loss(streamed)))(0.0), both[1](0.0)[0], 1e-10)
    else:
        close(both[0](0.0), both[1](0.0), 1e-10)


@pytest.mark.usefixtures("x64_off")
def test_memory_mapped_file_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsingreg._regression.stats.READ_ELEMENTS", 6 * 4096)
    x, y = collinear(4096 * 100)
    np.save(tmp_path / "rows.npy", np.hstack([x, y]).astype(">f8"))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r+")
    from_data(rows[:8192, :3], rows[:8192, 3:])
    tracemalloc.start()
    stats = from_data(rows[:, :3], rows[:, 3:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 10
    assert_right(stats.fit(), x, y)
    rows[300_000, 4] = np.nan
    with pytest.raises(ValueError, match="y holds nan at row 300000, column 1"):
        from_data(rows[:, :3], rows[:, 3:])


@pytest.mark.usefixtures("x64_off")
def test_weights_failures_and_mismatches():
    x, y = collinear(16)
    counts = np.arange(16) % 3
    stats = from_data(x, y, weights=counts).merge(from_data(x + np.nan, y, weights=0 * counts))
    assert_right(stats.fit(), x.repeat(counts, 0), y.repeat(counts, 0))
    assert stats.merge(from_data(jnp.asarray(x) / 0, y)).fit().status == jsr.Status.NONFINITE
    with pytest.raises(ValueError, match=r"\(3, 3, True\) and \(3, 3, False\)"):
        stats.merge(from_data(x, y, intercept=False))


@pytest.mark.parametrize(("axes", "kind"), [((4,), AxisType.Explicit), ((2, 2), AxisType.Auto)])
def test_rows_sharded_over_four_devices(axes, kind):
    mesh = cpu_mesh(*axes, axis_types=(kind,) * len(axes))
    x, y = collinear(4000, offset=1000.0)
    sharded = jax.device_put((x, y), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))

    def run(x, y):
        fit = jsr.fit(x, y, intercept=True, mesh=mesh)
        return fit.nll, fit

    program = jax.jit(jax.grad(run, 1, has_aux=True)).lower(*sharded).compile()
    gradient, fit = jax.device_get(program(*sharded))
    assert_right(fit, x, y, 1e-11)
    residuals = y - x @ fit.coef.T - fit.intercept
    close(gradient, residuals @ np.linalg.pinv(fit.cov, rtol=1e-10), 1e-10)
    assert "[4000," not in program.as_text()


@pytest.mark.usefixtures("x64_off")
def test_host_rows_that_the_devices_do_not_divide():
    x, y = collinear(11)
    assert_right(jsr.fit(x, y, intercept=True, mesh=cpu_mesh(4)), x, y)


def test_two_processes(tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the host name is not loopback, and Gloo would listen on its address")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    x, y = collinear(400, offset=1000.0)
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    script = Path(__file__).with_name("worker.py")
    workers = [
        subprocess.Popen([sys.executable, script, str(port), str(index), tmp_path])
        for index in (0, 1)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    draws = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(jax.random.key(0), i)))(
        np.arange(10)
    )
    for index in (0, 1):
        fit, results = np.load(tmp_path / f"{index}.npy", allow_pickle=True)
        assert_right(fit, x, y, 1e-11)
        close(results, draws)
