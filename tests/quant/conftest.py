from tests.kernels.conftest import half, many_tokens  # noqa: F401
