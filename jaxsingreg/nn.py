"""Nonlinear regression with singular noise: learned features, closed-form last layer."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ._core.inputs import as_array, as_flag, check_finite
from ._distributions.normal import SingularNormal
from ._regression.fit import fit
from ._regression.result import Fit

__all__ = ["FrozenHead", "RegressionHead"]


class RegressionHead(eqx.Module):
    """The model `y = Θ features(x) + intercept + e`, with `Θ` and the noise solved exactly.

    Only the feature map has parameters. Its loss is the likelihood with the last layer and
    the covariance at their optimum, so exact relations among the responses hold in every
    prediction, from the first step on.

    Parameters
    ----------
    features
        Maps one input to a vector: an equinox module or any function.
    passthrough
        Regress on the inputs too. A law that involves them, such as "the total is what
        came in", is then exact as well.
    intercept, rank, resolution
        As in `fit`.
    """

    features: Callable[[Array], Array]
    passthrough: bool = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)
    # Static, so that no optimiser trains it.
    resolution: float | tuple[float, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        features: Callable[[Array], Array],
        *,
        passthrough: bool = False,
        intercept: bool = True,
        rank: int | None = None,
        resolution: Any = None,
    ) -> None:
        if not callable(features):
            raise TypeError(f"features must be callable, not {type(features).__name__}")
        self.features = features
        self.passthrough = as_flag("passthrough", passthrough)
        self.intercept = as_flag("intercept", intercept)
        self.rank = rank
        steps = None if resolution is None else as_array("resolution", resolution).tolist()
        self.resolution = tuple(steps) if isinstance(steps, list) else steps

    def regressors(self, x: Any) -> Float[Array, "N n"]:
        """The features of each row of `x`. A 1-D `x` is one column."""
        x = as_array("x", x)
        check_finite("x", x)
        x = jnp.asarray(x[:, None] if x.ndim == 1 else x)
        parts = [jax.vmap(self.features)(x), *([x] if self.passthrough else [])]
        return jnp.concatenate([part.reshape(len(x), -1) for part in parts], axis=1)

    def __call__(self, x: Any, y: Any, *, weights: Any = None) -> Fit:
        """The closed-form fit of `y` on the features of `x`."""
        if weights is not None:
            # A NaN in an ignored row would otherwise reach the features' gradients.
            x = as_array("x", x)
            ignored = (jnp.asarray(weights) == 0).reshape(-1, *[1] * (x.ndim - 1))
            x = jnp.where(ignored & ~jnp.isfinite(x), 0, x)
        return fit(
            self.regressors(x),
            y,
            intercept=self.intercept,
            weights=weights,
            rank=self.rank,
            resolution=self.resolution,
        )

    def loss(self, x: Any, y: Any, *, weights: Any = None) -> Float[Array, ""]:
        """The profile negative log-likelihood per row.

        A batch needs more rows than features and responses together, or it is fitted exactly
        and teaches nothing. Several times as many keep the head from overfitting it.
        """
        result = self(x, y, weights=weights)
        needed, rows = sum(result.coef.shape) + self.intercept, len(y)
        if rows < needed:
            raise ValueError(
                f"{rows} rows are too few for {result.coef.shape[1]} features and "
                f"{len(result.coef)} responses; use batches of at least {needed}"
            )
        return result.nll / result.nobs

    def freeze(self, x: Any, y: Any, *, weights: Any = None) -> "FrozenHead":
        """Solve the head on these data and keep it, to predict for new inputs."""
        return FrozenHead(self, jax.lax.stop_gradient(self(x, y, weights=weights)))


class FrozenHead(eqx.Module):
    """A `RegressionHead` with its last layer and noise fixed at `fit`."""

    head: RegressionHead
    fit: Fit

    def predict(self, x: Any) -> SingularNormal:
        """The distribution of `y` for each row of `x`; its `mean` is `(N, p)`."""
        mean = self.fit.predict(self.head.regressors(x))
        return eqx.tree_at(lambda noise: noise.mean, self.fit.noise, mean)

    def __call__(self, x: Any) -> SingularNormal:
        """The distribution of `y` for one input."""
        batch = self.predict(as_array("x", x)[None])
        return eqx.tree_at(lambda noise: noise.mean, batch, batch.mean[0])
