"""Errors in variables: the linear relations in data whose every variable may be noisy."""

from ._data import covariance
from ._decomposition import Decomposition, dual, weight_for
from ._frisch import Frisch, frisch
from ._gls import elementary, from_noise_directions, from_signal_directions, kalman_gls, ordinary
from ._status import Status
from ._theory import (
    Criteria,
    Diagnosis,
    NoiseBounds,
    check_decomposition,
    corank_bound,
    criteria,
    noise_bounds,
    signal_bounds,
)
from ._tls import TLSFit, tls
from ._weighted import principal, weighted

__all__ = [
    "Criteria",
    "Decomposition",
    "Diagnosis",
    "Frisch",
    "NoiseBounds",
    "Status",
    "TLSFit",
    "check_decomposition",
    "corank_bound",
    "covariance",
    "criteria",
    "dual",
    "elementary",
    "frisch",
    "from_noise_directions",
    "from_signal_directions",
    "kalman_gls",
    "noise_bounds",
    "ordinary",
    "principal",
    "signal_bounds",
    "tls",
    "weight_for",
    "weighted",
]
