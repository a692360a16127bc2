"""The one exception that the package defines."""


class BackendError(RuntimeError):
    """A backend refused the problem, a library that it needs is missing, or CUDA failed."""

    __module__ = "cublas_grouped"
