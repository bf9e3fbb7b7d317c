"""System identification when the noise covariance may be singular."""

from ._identify import Identification, fit_arx, fit_state_space
from ._kalman import Filtered, Innovations
from ._model import StateSpace
from ._order import LagSelection, select_lags

__all__ = [
    "Filtered",
    "Identification",
    "Innovations",
    "LagSelection",
    "StateSpace",
    "fit_arx",
    "fit_state_space",
    "select_lags",
]
