"""Has the GPU pass for an older one. It runs that one's PTX, within that one's shared memory."""

from devices import OTHERS

from cublas_grouped._cuda import driver, install

CARDS = {"{}.{}".format(*card.compute_capability): card for card in OTHERS[:3]}


def pretend(card):
    (major, minor), call = card.compute_capability, driver.call
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": card.multiprocessors,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": card.multiprocessor_shared_bytes,
    }

    def answer(function, *arguments):
        if function == "cuDeviceGetName":
            return card.name.encode()
        if function == "cuDeviceGetAttribute":
            return attributes[arguments[0].name.removeprefix("CU_DEVICE_ATTRIBUTE_")]
        if function == "cuFuncSetAttribute":  # CUDA keeps 1 kB of each block
            assert arguments[2] <= card.multiprocessor_shared_bytes - 1024, "it would not fit"
        return call(function, *arguments)

    driver.call, install.architecture = answer, lambda _: f"compute_{major}{minor}"
