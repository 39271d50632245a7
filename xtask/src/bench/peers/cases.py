"""Op cases in the words of `dlkern bench`, their targets, and new ones drawn from a seed."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOATS = ("f32", "f16", "bf16")
OTHER = "Other ops"
TINY = "A tiny op"

# Runs a peer's op some number of times, and returns that number.
Runner = Callable[[], int]


@dataclass(frozen=True)
class Operand:
    dtype: str
    shape: tuple[int, ...]
    transposed: bool


class Case:
    def __init__(self, text: str) -> None:
        self.text = text
        self.op, *words = text.split()
        self.inputs: dict[str, Operand] = {}
        self.attributes: dict[str, str] = {}
        for name, value in (word.split("=") for word in words):
            dtype, is_input, shape = value.partition(":")
            if is_input:
                lengths = tuple(
                    int(length)
                    for length in shape.removesuffix("T").split("x")
                    if length
                )
                self.inputs[name] = Operand(dtype, lengths, shape.endswith("T"))
            else:
                self.attributes[name] = value
        self.first = next(iter(self.inputs.values()))
        self.copies = int(self.attributes.get("copies", 1))
        self.axis = int(self.attributes.get("axis", 0 if self.op == "gather" else -1))
        self.causal = self.attributes.get("causal") == "true"
        self.size = math.prod(self.first.shape)

    def values(self, name: str) -> NDArray[Any]:
        """Random values of an input, as f32 or as indices, from the range that dlkern's side uses."""
        operand, rng = self.inputs[name], np.random.default_rng(sum(name.encode()))
        if name == "indices":
            return rng.integers(
                0,
                self.first.shape[self.axis if self.op == "gather" else 0],
                operand.shape,
            )
        low, high = (
            (0.25, 2) if self.op in ("log", "sqrt", "rsqrt", "pow", "div") else (-1, 1)
        )
        return np.resize(
            rng.uniform(low, high, 257 * 256).astype(np.float32), operand.shape
        )

    def nodes(self) -> int:
        """How many calls a peer's graph holds: a small op is repeated, to hide Python's overhead."""
        small = (
            max(math.prod(operand.shape) for operand in self.inputs.values()) <= 1 << 14
        )
        return self.copies * (64 if small else 1)

    def target(self) -> tuple[str, float]:
        """The group of this case, and the ratio to the best peer that dlkern aims for there."""
        rows = math.prod(self.first.shape[:-1])
        plain = self.axis == -1 and not any(
            operand.transposed for operand in self.inputs.values()
        )
        if self.op == "attention":
            cache, decoding = self.inputs["k"].dtype, self.first.shape[2] == 1
            return "Attention", {
                "f32": 2 if decoding else 1.4,
                "f16": 3,
                "bf16": 3,
            }.get(cache, 1)
        if self.op == "linear" and self.inputs["weight"].dtype not in FLOATS:
            return "Quantised linear", 2 if rows >= 8 else 1
        if self.op == "linear":
            return "Float products", 1.3 if 8 <= rows <= 64 else 1
        if self.op == "matmul" and plain and self.size >= 1 << 20:
            return "Float products", 1
        if self.op in ("softmax", "rms_norm", "swiglu", "rope") and plain:
            single = self.first.shape[2] == 1 if self.op == "rope" else rows == 1
            return "Row ops", 2 if single or self.first.dtype != "f32" else 1.3
        if self.op == "add" and plain:
            return (TINY if self.size <= 64 else "Row ops"), 1
        return OTHER, 1


def draw(seed: int) -> list[str]:
    """Shapes that no kernel was tuned on."""
    rng = random.Random(seed)
    pick, between = rng.choice, rng.randint
    cases = []
    for queries, dtype in [
        (queries, dtype) for queries in (1, between(200, 700)) for dtype in FLOATS
    ]:
        batch, heads, dim = (
            pick((1, 1, 2, 3)),
            between(1, 4),
            pick((64, 80, 96, 128, 160, 256)),
        )
        kv = f"{dtype}:{batch}x{heads}x{between(1500, 6000) if queries == 1 else queries}x{dim}"
        cases.append(
            f"attention q={dtype}:{batch}x{heads * between(1, 8)}x{queries}x{dim} k={kv} v={kv} causal=true"
        )
    for weight in (
        *FLOATS,
        "q8_0",
        "q4_0",
        "q4_k",
        "q6_k",
        pick(("q5_0", "q5_k", "iq4_nl", "mxfp4")),
    ):
        for rows in (
            pick((1, between(2, 7))),
            pick((between(8, 64), between(65, 400))),
        ):
            # ggml's repacked kernels need a multiple of 8 rows, as every real model has.
            n, k = (
                8 * between(70, 500),
                between(500, 4000) if weight in FLOATS else 256 * between(2, 16),
            )
            cases.append(
                f"linear a={weight if weight in FLOATS else 'f32'}:{rows}x{k} weight={weight}:{n}x{k}"
            )
    for dtype in ("f32", "bf16"):
        rows, width, tokens, dim = (
            between(100, 900),
            between(500, 6000),
            between(100, 700),
            pick((64, 96, 128, 256)),
        )
        a, table = f"{dtype}:{rows}x{width}", f"{dtype}:{tokens}x{dim // 2}"
        cube = f"{dtype}:{between(5, 60)}x{between(50, 400)}x{between(3, 200)}"
        batch, m, k, n = (
            between(1, 6),
            between(30, 500),
            between(30, 700),
            between(30, 500),
        )
        cases += [
            f"softmax a={a}",
            f"rms_norm a={a} weight={dtype}:{width}",
            f"swiglu a={a} b={a}",
            f"rope a={dtype}:{between(1, 2)}x{between(4, 20)}x{tokens}x{dim} cos={table} sin={table}",
            f"{pick(('sum', 'mean', 'max', 'argmax'))} a={cube} axis={between(0, 2)}",
            f"softmax a={cube} axis={between(0, 1)}",
            f"{pick(('exp', 'tanh', 'gelu', 'silu', 'sigmoid'))} a={a}T",
            f"{pick(('sub', 'mul', 'maximum'))} a={a} b={pick((a + 'T', f'{dtype}:{width}', f'{dtype}:{rows}x1'))}",
            f"permute a={cube} axes={pick(('2,0,1', '1,0,2', '0,2,1', '2,1,0'))}",
            f"matmul a={dtype}:{batch}x{m}x{k}{pick(('', 'T'))} b={dtype}:{batch}x{k}x{n}{pick(('', 'T'))}",
        ]
    return cases
