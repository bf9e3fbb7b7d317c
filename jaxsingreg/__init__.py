"""Regression when the noise covariance may be singular."""

from ._distributions.likelihood import logpdet, nll
from ._distributions.matrix_normal import SingularMatrixNormal
from ._distributions.normal import SingularNormal
from ._regression.fit import fit
from ._regression.result import Fit
from ._regression.status import Status

__all__ = ["Fit", "SingularMatrixNormal", "SingularNormal", "Status", "fit", "logpdet", "nll"]
