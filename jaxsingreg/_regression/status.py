"""What can be wrong with a fit, and what to do about it."""

import enum

from .._core.results import Flagged


class Status(enum.IntFlag):
    """The flags of fits and tests. Test one with `fit.status & Status.NONFINITE`."""

    OK = 0
    NONFINITE = 1
    """Data or a traced option are not finite or not allowed, or `cov` is out of range."""
    TOO_FEW_SAMPLES = 2
    """The residuals have no degrees of freedom to spare: `rank` is a lower bound."""
    NEAR_CUTOFF = 4
    """A direction of `x` or of the noise lies between half and ten times the cutoff."""
    RANK_UNSUPPORTED = 8
    """The `rank` asked for exceeds the rank that the data hold."""
    NOT_ESTIMABLE = 16
    """A hypothesis is about coefficients that collinear regressors leave undetermined."""
    CONTRADICTORY = 32
    """A hypothesis or restrictions contradict themselves or an exact relation."""
    NOT_CONVERGED = 64
    """`fit_restricted` stopped before its estimates settled."""
    INCOMPARABLE = 128
    """Two fits differ in noise rank, support, rows or responses."""


ADVICE = {
    Status.NONFINITE: (
        "the data hold NaN, an infinity or a negative weight, a traced option is out of "
        "range, or a result overflowed or underflowed. "
        "Give missing rows weight 0, or rescale the data."
    ),
    Status.TOO_FEW_SAMPLES: (
        "the noise rank equals the number of rows less x_rank, so it is only a lower bound "
        "and the relations may be spurious. Add rows or remove regressors."
    ),
    Status.NEAR_CUTOFF: (
        "a direction of x or of the noise is about as small as rounding error, so a rank "
        "is in doubt. Use float64, remove large offsets, or set rtol."
    ),
    Status.RANK_UNSUPPORTED: (
        "the data hold fewer noise directions than the rank asked for, at which the "
        "likelihood has no maximum. Lower rank or leave it out."
    ),
    Status.NOT_ESTIMABLE: (
        "the regressors are collinear, and a row of L depends on which solution is chosen. "
        "Test combinations that are orthogonal to fit.coef_null_space, such as differences."
    ),
    Status.CONTRADICTORY: (
        "the conditions contradict each other, or a relation that the data hold exactly "
        "(see Fit.relations). Correct them, or give resolution= if the data are rounded."
    ),
    Status.NOT_CONVERGED: "the estimates had not settled. Raise max_steps, or use float64.",
    Status.INCOMPARABLE: (
        "the fits differ in noise rank, support, rows or responses, so their likelihoods "
        "have no ratio."
    ),
}


class Checked(Flagged):
    """A result whose status holds these flags."""

    _advice = ADVICE
