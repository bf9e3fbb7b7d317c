"""A scikit-learn estimator for data frames, with defaults that suit rounded tables."""

from .._core.extras import needs_extra

with needs_extra("estimator"):
    from ._estimator import SingularRegression
    from ._rounding import detect_resolution
    from ._summary import RegressionSummary
    from ._typos import BrokenRelation

__all__ = ["BrokenRelation", "RegressionSummary", "SingularRegression", "detect_resolution"]

# Pickles name the class by its module, and only the public one is sure to last.
SingularRegression.__module__ = __name__
