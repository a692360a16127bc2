"""The one exception that the package defines."""

import re


class BackendError(RuntimeError):
    """Says that a backend refused the problem, that a library which it needs is missing, or that
    CUDA failed.
    """


def require_version(name: str, version: str, oldest: tuple[int, int], purpose: str = "") -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise BackendError(
            f"{name} is {version}, but cublas_grouped {purpose}needs {name} "
            f"{oldest[0]}.{oldest[1]} or later. Upgrade it."
        )
