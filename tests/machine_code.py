"""Finds, in a Hopper kernel's machine code, signals that may overtake a load from shared memory.

A signal on an mbarrier does not wait for the warp's earlier loads. If it releases what they read,
a copy may overwrite that first. Whether a load has finished by then is the compiler's choice, so
only the machine code tells. No GPU is needed, but nvdisasm is.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility

_LINE = re.compile(
    r"(?P<label>\.L_x_\d+):|"
    r"/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@!?U?P\w+ )?(?P<text>[^;]*);"
    r"\s*/\* 0x\w+ \*/\s*/\* 0x(?P<high_word>\w+) \*/"
)


class Instruction(NamedTuple):
    address: str
    guard: str | None  # the predicate that it depends on
    text: str
    sets: int  # the scoreboard that counts it until its result has arrived
    waits_for: int  # a bit for each scoreboard

    @property
    def is_shared_load(self):
        return self.text.startswith("LDS") and self.guard != "@!PT "

    @property
    def is_signal(self):
        return self.text.startswith("SYNCS.ARRIVE") and ".A1T0" in self.text


def disassemble(cubin):
    """Returns the instructions, and each label's index among them."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", "-hex", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions, labels = [], {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(instructions)
            continue
        control = int(line["high_word"], 16) >> 41
        fields = line["address"], line["guard"], " ".join(line["text"].split())
        instructions.append(Instruction(*fields, control >> 5 & 7, control >> 11 & 63))
    return instructions, labels


def _successors(index, instruction, labels):
    operation = instruction.text.split()[0]
    targets = []
    if operation.startswith(("BRA", "BRX", "CALL")):
        targets = [labels[name] for name in re.findall(r"\.L_x_\d+", instruction.text)]
    always_leaves = re.match(r"BRA `|BRX|EXIT|RET", instruction.text) and not instruction.guard
    return targets if always_leaves else [*targets, index + 1]


def _is_of_the_epilogue(instructions, index):
    """Whether a load is stored as it is. Then it reads staged results, which no mbarrier guards."""
    load, later = instructions[index], instructions[index + 1 :]
    user = next((each for each in later if each.waits_for >> load.sets & 1), load)
    register = load.text.split()[1].rstrip(",")
    return user.text.startswith("STG") and user.text.endswith(f" {register}")


def overtaking_signals(cubin):
    """Returns each load and signal with a path between them on which nothing waits for the load.

    A warp's loads from shared memory finish in order, so only the latest one has to be followed.
    """
    instructions, labels = disassemble(cubin)
    assert any(each.is_signal for each in instructions)
    loads = {
        index
        for index, each in enumerate(instructions)
        if each.is_shared_load and not _is_of_the_epilogue(instructions, index)
    }
    found = []
    for start in sorted(loads):
        load, ahead, seen = instructions[start], [start + 1], set()
        while ahead:
            if (index := ahead.pop()) in seen or index == len(instructions):
                continue
            seen.add(index)
            step = instructions[index]
            if step.waits_for >> load.sets & 1 or index in loads:
                continue
            if step.is_signal:
                found.append(f"{load.address} {load.text} -> {step.address} {step.text}")
            ahead += _successors(index, step, labels)
    return found
