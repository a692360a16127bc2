"""The reports that kernels make of bad sizes. A test that causes one has to take it."""

from cublas_grouped._cuda import bad_sizes, driver


def wait():
    """Waits for each GPU that can have a report, real or fake."""
    for index in list(bad_sizes._records):
        with driver.context(index):
            driver.call("cuCtxSynchronize")


def take():
    """Returns the text of the error that the next call would raise, or "" if it would run."""
    wait()
    try:
        for index in list(bad_sizes._records):
            bad_sizes.raise_if_reported(index)
    except ValueError as error:
        return str(error)
    return ""
