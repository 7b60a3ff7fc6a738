"""The kernels of the layers around the experts."""
