"""The ops to compare. Each is written once in PyTorch, and in float64 that is the reference too."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Function = Callable[..., torch.Tensor | tuple[torch.Tensor, ...]]
EPS = 1e-6


@dataclass(frozen=True)
class Case:
    name: str
    target: str
    op: str
    # The shape of each input, by dlkern's name for it, in the order of `function`'s parameters.
    inputs: dict[str, tuple[int, ...]]
    function: Function
    attributes: dict[str, object] = field(default_factory=dict)
    variants: tuple[str, ...] = ("portable",)
    # PyTorch's sides, beside the eager one.
    peers: dict[str, Function] = field(default_factory=dict)
    # What is measured: `bandwidth` or `arithmetic` on the device, or `host` time.
    bound: str = "bandwidth"


def rms_norm(a: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(a, weight.shape, weight, EPS)


def layer_norm(a: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(a, weight.shape, weight)


def add_rms_norm(
    a: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    total = a + residual
    return rms_norm(total, weight), total


def rope(a: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = a.chunk(2, -1)
    return torch.cat((low * cos - high * sin, low * sin + high * cos), -1)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    # PyTorch's causal mask starts at the top left, where a single query would see one key.
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
    )


def attention_by(backend: SDPBackend, *qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return attention(*qkv)


def row_ops(tiny: bool) -> list[Case]:
    rows, width = (4, 256) if tiny else (8192, 8192)
    a, weight, table = (rows, width), (width,), (rows, 64)
    plain = "90% of copy bandwidth, 1x compiled"
    fused = f"{plain}, 2x eager"

    def case(
        op: str,
        target: str,
        function: Function,
        attributes: dict[str, object] | None = None,
        **inputs: tuple[int, ...],
    ) -> Case:
        peers: dict[str, Function] = {
            "compiled": torch.compile(function, dynamic=False)
        }
        return Case(op, target, op, inputs, function, attributes or {}, peers=peers)

    return [
        case("add", plain, lambda a, b: a + b, a=a, b=a),
        case("softmax", plain, lambda a: a.softmax(-1), a=a),
        case("rms_norm", plain, rms_norm, a=a, weight=weight),
        case("layer_norm", plain, layer_norm, a=a, weight=weight),
        case(
            "repeat_interleave",
            plain,
            lambda a: a.repeat_interleave(4, 1),
            {"repeats": 4, "axis": 1},
            a=(1, 8, 2 * rows, 128),
        ),
        case("add_rms_norm", fused, add_rms_norm, a=a, residual=a, weight=weight),
        case("swiglu", fused, lambda a, b: functional.silu(a) * b, a=a, b=a),
        case("rope", fused, rope, a=(1, width // 128, rows, 128), cos=table, sin=table),
    ]


def attentions(tiny: bool) -> list[Case]:
    heads, lengths, prompt = (
        (1, [70, 200], 40) if tiny else (8, [1024, 4096, 32768], 4096)
    )

    def inputs(queries: int, keys: int) -> dict[str, tuple[int, ...]]:
        cache = (1, heads, keys, 128)
        return {"q": (1, 4 * heads, queries, 128), "k": cache, "v": cache}

    target = "2x eager when short, 85% of bandwidth when long"
    decoding = [
        Case(
            f"decode attention, {n} keys", target, "attention", inputs(1, n), attention
        )
        for n in lengths
    ]
    prefill = Case(
        f"prefill attention, {prompt} tokens",
        "1x flash, then cuDNN",
        "attention",
        inputs(prompt, prompt),
        attention,
        {"causal": "true"},
        ("portable", "tensor cores"),
        {
            "flash": functools.partial(attention_by, SDPBackend.FLASH_ATTENTION),
            "cuDNN": functools.partial(attention_by, SDPBackend.CUDNN_ATTENTION),
        },
        "arithmetic",
    )
    return [*decoding, prefill]


def products(tiny: bool) -> list[Case]:
    side, width, rows = (48, 64, 20) if tiny else (4096, 8192, 512)
    square, weight = (side, side), (width, width)
    return [
        Case(
            f"matmul, {side} cubed",
            "0.85x eager, 1x with cuBLAS",
            "matmul",
            {"a": square, "b": square},
            torch.matmul,
            variants=("portable", "tensor cores", "cuBLAS"),
            bound="arithmetic",
        ),
        Case(
            "4-bit linear, 1 row",
            "2.5x eager in bf16",
            "linear",
            {"a": (1, width), "weight": weight},
            functional.linear,
            {"format": "q4_0"},
        ),
        Case(
            f"4-bit linear, {rows} rows",
            "none",
            "linear",
            {"a": (rows, width), "weight": weight},
            functional.linear,
            {"format": "q4_0"},
            ("portable", "tensor cores"),
            bound="arithmetic",
        ),
    ]


def standard(tiny: bool) -> list[Case]:
    launch = Case(
        "host time of a launch",
        "3x eager, at most 2.5 us",
        "add",
        {"a": (64,), "b": (64,)},
        torch.add,
        bound="host",
    )
    return [launch, *products(tiny), *attentions(tiny), *row_ops(tiny)]
