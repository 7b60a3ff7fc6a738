"""What all kernels share: the choice of implementation, launches and operator registration."""
