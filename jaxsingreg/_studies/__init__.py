"""Monte Carlo studies and the simulations that go in them."""
