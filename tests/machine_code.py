"""Finds two races in a Hopper kernel's machine code. No GPU is needed, but nvdisasm is.

A signal on an mbarrier does not wait for the warp's earlier loads. If it releases what they read,
a copy may overwrite that first. And a `wgmma` reads its operand from registers while later
instructions run, so none of those may write them. Both depend on the compiler's choices, so only
the machine code tells.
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
_UNCOUNTED = 7  # as the number of a scoreboard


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
    def written(self):
        """Returns the numbers of the registers that it writes, unless it is a `wgmma`."""
        operation = r"(?:LOP3|SHFL|ATOM)\S* P\w+,|(?!.GMMA|WARPSYNC)\S+"  # with a predicate or not
        target = re.match(rf"(?:{operation}) R(\d+)", self.text)
        parts = self.text.split()[0].split(".")
        count = 4 if {"128", "4"} & {*parts} else 2 if {"64", "WIDE", "2"} & {*parts} else 1
        return set(range(int(target[1]), int(target[1]) + count)) if target else set()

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


def _goes_straight_on(instruction):
    return not instruction.text.startswith(("BRA", "BRX", "EXIT", "RET", "CALL", "SYNCS"))


def overtaking_signals(instructions, labels):
    """Returns each load and signal with a path between them on which nothing waits for the load.

    A warp's loads from shared memory finish in order, so only the latest one has to be followed.
    Shuffles join that order, and the compiler may count one of those in place of a load.
    """
    assert any(each.is_signal for each in instructions)
    loads = {
        index
        for index, each in enumerate(instructions)
        if each.is_shared_load and not _is_of_the_epilogue(instructions, index)
    }
    found = []
    for start in sorted(loads):
        load = instructions[start]
        counted = start
        while load.sets == _UNCOUNTED and _goes_straight_on(instructions[counted]):
            counted += 1
            if instructions[counted].text.startswith("SHFL"):
                load = instructions[start := counted]

        def has_arrived(index, load=load):
            return instructions[index].waits_for >> load.sets & 1 or index in loads

        later = _reached(start, instructions, labels, has_arrived)
        found += [_described(load, step) for step in later if step.is_signal]
    return found


def overwritten_operands(instructions, labels):
    """Returns each `wgmma` and instruction that may write its operand's registers while it runs."""

    def waits_for_all(index):
        return instructions[index].text == "WARPGROUP.DEPBAR.LE gsb0, 0x0"

    found = []
    for start, product in enumerate(instructions):
        if operand := re.match(r"[HQ]GMMA\S* R\d+, R(\d+),", product.text):
            read = set(range(int(operand[1]), int(operand[1]) + 4))
            later = _reached(start, instructions, labels, waits_for_all)
            found += [_described(product, step) for step in later if step.written & read]
    return found


def _reached(start, instructions, labels, is_end):
    """Yields the instructions that may follow one, on any path, before an index that `is_end`."""
    ahead, seen = [start + 1], set()
    while ahead:
        if (index := ahead.pop()) not in seen and index < len(instructions) and not is_end(index):
            seen.add(index)
            yield instructions[index]
            ahead += _successors(index, instructions[index], labels)


def _described(first, second):
    return f"{first.address} {first.text} -> {second.address} {second.text}"
