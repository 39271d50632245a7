"""What a run works with, and what it gives."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

# The most that a row of a result may differ from float64's, as a share of its length. Rounding
# to bf16 gives about 0.002, and rounding activations to 8 bits about 0.004.
TOLERANCE = 0.01
# The same for a whole model's logits.
MODEL_TOLERANCE = 0.05

# The variants of a kernel: its route, and DLKERN_TENSOR_CORES.
VARIANTS = {
    "portable": ("builtin", "0"),
    "tensor cores": ("builtin", "1"),
    "cuBLAS": ("vendor", "0"),
}


@dataclass(frozen=True)
class Setup:
    programs: Path
    scratch: Path
    # PyTorch's device. dlkern's is always `cuda`.
    device: str
    tiny: bool

    def dlkern(self, variant: str, program: str, *words: object) -> dict[str, Any]:
        """Runs one of dlkern's programs, and gives the JSON that it prints."""
        settings = {"DLKERN_TENSOR_CORES": VARIANTS[variant][1]}
        # dlkern gets the cuBLAS that PyTorch has loaded, so that both sides have the same.
        maps = Path("/proc/self/maps").read_text().splitlines()
        folders = [os.environ.get("DLKERN_LIBRARY_PATH")] + [
            os.path.dirname(line.split(maxsplit=5)[5])
            for line in maps
            if "/libcublas.so" in line
        ][:1]
        settings["DLKERN_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        done = subprocess.run(
            [self.programs / program, *map(str, words), "--device=cuda"],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise RuntimeError(done.stderr.strip() or f"status {done.returncode}")
        return dict(json.loads(done.stdout))


@dataclass
class Figure:
    """One side's time for one call, and how far its result is from float64's."""

    ns: float
    error: float


@dataclass
class Row:
    case: str
    target: str
    # What one call must read and write, if that is what bounds it.
    moved_bytes: int = 0
    tolerance: float = TOLERANCE
    ours: dict[str, Figure] = field(default_factory=dict)
    theirs: dict[str, Figure] = field(default_factory=dict)
    # Why a side has no figure.
    failures: dict[str, str] = field(default_factory=dict)

    def wrong(self) -> list[str]:
        """Those of dlkern's variants that failed, or gave a wrong result."""
        return [side for side in self.failures if side in VARIANTS] + [
            side
            for side, figure in self.ours.items()
            if not figure.error <= self.tolerance
        ]


def error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """The greatest error of any row, as a share of that row's length."""
    if got.shape != want.shape:
        raise RuntimeError(f"the result is {list(got.shape)}, not {list(want.shape)}")
    return float(((got.to(want) - want).norm(dim=-1) / want.norm(dim=-1)).max())
