import pytest


def slow_on_cpu(*values):
    """Parameters that `make test` leaves to `make test-slow` where there is no GPU."""
    return pytest.param(*values, marks=pytest.mark.slow_on_cpu)
