"""The local experts' operators, built from the routing kernels and the grouped GEMMs."""
