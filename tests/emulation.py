"""Has the GPU pass for an older one. It runs that one's PTX, within that one's shared memory."""

from devices import H100, OTHERS

from cublas_grouped._cuda import driver, install

CARDS = {"{}.{}".format(*card.compute_capability): card for card in OTHERS[:3]}

card = H100  # the fake GPU is this one too


def attribute(which):
    return {
        "COMPUTE_CAPABILITY_MAJOR": card.compute_capability[0],
        "COMPUTE_CAPABILITY_MINOR": card.compute_capability[1],
        "MULTIPROCESSOR_COUNT": card.multiprocessors,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": card.multiprocessor_shared_bytes,
    }[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


def architecture():
    return "sm_90a" if card is H100 else "compute_{}{}".format(*card.compute_capability)


def fits(shared_bytes, blocks=1):
    """On one multiprocessor. CUDA keeps 1 kB of each block."""
    return blocks * (shared_bytes + 1024) <= card.multiprocessor_shared_bytes


def pretend(other):
    global card
    card, call = other, driver.call

    def answer(function, *arguments):
        if function == "cuDeviceGetName":
            return card.name.encode()
        if function == "cuDeviceGetAttribute":
            return attribute(arguments[0])
        if function == "cuFuncSetAttribute":
            assert fits(arguments[2])
        return call(function, *arguments)

    driver.call, install.architecture = answer, lambda _: architecture()
