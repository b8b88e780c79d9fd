"""Compile Triton kernels for a GPU that is not there, through their real launchers, and read the machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {80: 166_912, 86: 101_376, 90: 232_448, 100: 232_448}
_MATRIX_OPCODES = {"HGMMA": "wgmma", "UTCHMMA": "tcgen05", "HMMA": "mma"}


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    shared_bytes: int


class CompileOnlyDriver:
    """Answers Triton's questions as a GPU of one architecture would, keeps what it is asked to load, runs nothing."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture
        self.utils = self
        self.loaded: list[Binary] = []

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps one kernel cache per device

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[self.architecture], "multiprocessor_count": 132}

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: int) -> tuple[int, ...]:
        self.loaded.append(Binary(name, cubin, shared_bytes))
        return 1, 1, 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: None


@contextmanager
def kernels_that_do_not_run() -> Iterator[None]:
    """They take tensors of any device, and leave no results to check."""
    with (
        patch("vlkernels.ops.launching.why_unsupported", return_value=None),
        patch("vlkernels.ops.checks.passes", return_value=True),
    ):
        yield


@contextmanager
def compiling_for(architecture: int) -> Iterator[CompileOnlyDriver]:
    """Inside, launching a kernel compiles it. A kernel that this process has compiled before is not loaded again."""
    config = triton.runtime.driver
    before, driver = config._active, CompileOnlyDriver(architecture)
    config.set_active(driver)
    try:
        with kernels_that_do_not_run():
            yield driver
    finally:
        config.set_active(before)


def describe(cubin: bytes) -> dict[str, Any]:
    """Registers, spills, the kind of matrix instruction, and the length of the inner loop."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _cuobjdump(cubin, "-res-usage"))
    assert usage is not None
    code = machine_code(cubin)
    opcodes = count_opcodes(code)
    kinds = [kind for opcode, kind in _MATRIX_OPCODES.items() if opcodes[opcode]]
    return {
        "registers": int(usage[1]),
        "spill_bytes": int(usage[2]),
        "matmul": kinds[-1] if kinds else "none",  # the slowest kind present
        "loop_instructions": len(inner_loop(code)),
    }


def has_atomics(cubin: bytes) -> bool:
    """In its inner loop."""
    opcodes = count_opcodes(inner_loop(machine_code(cubin)))
    return any(opcode.startswith(("ATOMG", "REDG")) or opcode == "RED" for opcode in opcodes)


def machine_code(cubin: bytes) -> list[tuple[int, str]]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(.+?)\s*;", _cuobjdump(cubin, "-sass"))
    return [(int(address, 16), instruction) for address, instruction in lines]


def count_opcodes(code: list[tuple[int, str]]) -> Counter[str]:
    return Counter(re.split(r"[. ]", instruction)[0] for _, instruction in code)


def inner_loop(code: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Of the innermost loops, the one with the most matrix instructions; of several, the shortest: it has no mask."""
    loops = []
    for address, instruction in code:
        jump = re.fullmatch(r"BRA.*0x([0-9a-f]+)", instruction)
        if jump and (target := int(jump[1], 16)) < address:
            body = [line for line in code if target <= line[0] <= address]
            opcodes = count_opcodes(body)
            if any(opcodes[opcode] for opcode in _MATRIX_OPCODES) and not opcodes["EXIT"]:
                loops.append(body)
    innermost = [loop for loop in loops if not any(set(other) < set(loop) for other in loops)]
    return min(
        innermost, key=lambda loop: (-sum(map(count_opcodes(loop).__getitem__, _MATRIX_OPCODES)), len(loop)), default=[]
    )


@lru_cache(maxsize=4)
def _cuobjdump(cubin: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
