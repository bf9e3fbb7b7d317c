"""What can be wrong with a fit, and what to do about it."""

import enum


class Status(enum.IntFlag):
    """The flags in `Fit.status`. Test one with `fit.status & Status.NONFINITE`."""

    OK = 0
    NONFINITE = 1
    """The data hold NaN, an infinity or a negative weight, or a result overflowed."""
    TOO_FEW_SAMPLES = 2
    """The residuals have no degrees of freedom to spare: `rank` is a lower bound."""
    NEAR_CUTOFF = 4
    """A direction of `x` or of the noise lies between half and ten times the cutoff."""
    RANK_UNSUPPORTED = 8
    """The `rank` asked for exceeds the rank that the data hold."""


ADVICE = {
    Status.NONFINITE: (
        "the data hold NaN, an infinity or a negative weight, or a result overflowed. "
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
}
