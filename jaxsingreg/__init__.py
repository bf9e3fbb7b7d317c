"""Regression when the noise covariance may be singular."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import eiv, nn, sysid
from ._descent.descend import Descent, descend
from ._descent.verify import Verification, verify
from ._distributions.likelihood import logpdet, nll
from ._distributions.matrix_normal import SingularMatrixNormal
from ._distributions.normal import SingularNormal
from ._inference.comparison import Comparison, compare
from ._inference.hypothesis import Hypothesis, linear_hypothesis
from ._inference.outcomes import FTest, LikelihoodRatio
from ._inference.restricted import RestrictedFit, fit_restricted
from ._regression.fit import fit
from ._regression.result import Fit
from ._regression.stats import SufficientStats
from ._regression.status import Status
from ._studies.monte_carlo import Interrupted, monte_carlo
from ._studies.simulate import FixedDesign, System, random_system, simulate
from ._studies.summary import Summary

if TYPE_CHECKING:
    from . import estimator as estimator
    from . import plot as plot

__all__ = [
    "Comparison",
    "Descent",
    "FTest",
    "Fit",
    "FixedDesign",
    "Hypothesis",
    "Interrupted",
    "LikelihoodRatio",
    "RestrictedFit",
    "SingularMatrixNormal",
    "SingularNormal",
    "Status",
    "SufficientStats",
    "Summary",
    "System",
    "Verification",
    "compare",
    "descend",
    "eiv",
    "fit",
    "fit_restricted",
    "linear_hypothesis",
    "logpdet",
    "monte_carlo",
    "nll",
    "nn",
    "random_system",
    "simulate",
    "sysid",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    # These need extras, so they load on first use.
    if name in ("estimator", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
