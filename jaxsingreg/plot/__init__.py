"""Pictures of results. Each function takes an optional `ax`, and returns the axes it drew on."""

from .._core.extras import needs_extra

with needs_extra("plot"):
    from ._distribution import distribution
    from ._fits import descent, spectrum
    from ._prediction import prediction
    from ._simplex import simplex

__all__ = ["descent", "distribution", "prediction", "simplex", "spectrum"]
