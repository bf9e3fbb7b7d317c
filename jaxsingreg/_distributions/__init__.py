"""Normal distributions whose covariance may be singular."""
