"""Builds the files in _kernels with NVRTC, through a disk cache that is keyed by content."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .._core.errors import BackendError
from . import install

_KERNELS = Path(__file__).parent.parent / "_kernels"
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Variant:
    """Names one build of the kernel `name`, from the file of that name, with macros defined as
    `NAME=value`.
    """

    name: str
    defines: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, **macros: object) -> "Variant":
        return cls(name, tuple(f"{macro}={value}" for macro, value in macros.items()))


@cache
def source(name: str) -> str:
    """Returns the kernel's file with its headers written out, so that a cache key covers them.

    A header stands only where it is first included, even if that is inside an `#ifdef`.
    """
    included: set[str] = set()

    def expand(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        text = (_KERNELS / file).read_text().replace("#pragma once", "")
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), text)

    return expand(f"{name}.cu")


def build(variant: Variant, architecture: str) -> tuple[bytes, str]:
    """Returns the cubin, or for a virtual architecture PTX, and the compiler's report.

    Needs neither a GPU nor a driver.
    """
    from cuda.bindings import nvrtc

    options = [option.encode() for option in _options(variant, architecture)]
    text, file = source(variant.name).encode(), f"{variant.name}.cu".encode()
    _, program = nvrtc.nvrtcCreateProgram(text, file, 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode()
        if status:
            raise BackendError(f"NVRTC could not build {variant} for {architecture}:\n{report}")
        kind = "PTX" if architecture.startswith("compute") else "CUBIN"
        binary = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, binary)
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(variant: Variant, architecture: str) -> list[str]:
    defines = [f"-D{define}" for define in variant.defines]
    return [
        f"-arch={architecture}",
        "-std=c++17",
        "-default-device",
        "--ptxas-options=-v",
        *defines,
    ]


def cache_directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CUBLAS_GROUPED_CACHE_DIR") or f"{caches}/cublas_grouped")


def cubin(variant: Variant, architecture: str) -> bytes:
    """Returns the variant's binary from the disk cache, or builds and stores it.

    An entry is its cubin's checksum and then the cubin. A cache that fails only costs a build.
    """
    key = repr((source(variant.name), _options(variant, architecture), install.nvrtc().version))
    path = cache_directory() / f"{variant.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]

    binary, _ = build(variant, architecture)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
    return binary
