"""A case in eager PyTorch, written as its users write it."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from .cases import Case, Runner

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "i64": torch.int64,
}


def rope(a: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    x, y = a.chunk(2, -1)
    return torch.cat((x * cos - y * sin, x * sin + y * cos), -1)


def bind(case: Case, tensors: list[torch.Tensor]) -> Callable[[], object]:
    a, axis, settings = tensors[0], case.axis, case.attributes
    partial = functools.partial
    match case.op:
        case "sum" | "mean" | "max" | "argmax" | "softmax":
            return partial(
                getattr(torch, "amax" if case.op == "max" else case.op), a, axis
            )
        case "gelu":
            return partial(
                functional.gelu, a, approximate=settings.get("approximate", "none")
            )
        case "swiglu":
            return lambda: functional.silu(a).mul_(tensors[1])
        case "rms_norm" | "layer_norm":
            return partial(getattr(functional, case.op), a, a.shape[-1:], *tensors[1:])
        case "add_rms_norm":
            return lambda: functional.rms_norm(a + tensors[1], a.shape[-1:], tensors[2])
        case "rope":
            return partial(rope, *tensors)
        case "attention":
            queries, keys = a.shape[2], tensors[1].shape[2]
            square = case.causal and queries == keys
            offset = case.causal and 1 < queries != keys
            mask = (
                torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
                if offset
                else None
            )
            attend = functional.scaled_dot_product_attention
            return partial(
                attend, *tensors[:3], attn_mask=mask, is_causal=square, enable_gqa=True
            )
        case "repeat_interleave":
            return partial(torch.repeat_interleave, a, int(settings["repeats"]), axis)
        case "permute":
            return a.permute(
                [int(axis) for axis in settings["axes"].split(",")]
            ).contiguous
        case "concat":
            return partial(torch.cat, tensors, axis)
        case "gather":
            return partial(torch.index_select, a, axis, tensors[1].flatten())
        case "scatter_add":
            return partial(torch.index_add, a, 0, tensors[1], tensors[2])
        case "cast":
            return partial(a.to, DTYPES[settings["dtype"]])
        case op:
            function = getattr(torch, op, None) or getattr(functional, op)
            if case.first.transposed:
                # dlkern's result is contiguous, and PyTorch's would keep the strides of its input.
                return lambda: function(*tensors).contiguous()
            return partial(function, *tensors)


def runners(case: Case, threads: int) -> Iterator[tuple[str, Runner]]:
    dtypes = {operand.dtype for operand in case.inputs.values()}
    mixed = case.op in ("linear", "attention") and len(dtypes) > 1
    if mixed or case.op == "quantize" or not dtypes <= DTYPES.keys():
        return
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)

    def tensor(name: str) -> torch.Tensor:
        dense = torch.from_numpy(case.values(name)).to(
            DTYPES[case.inputs[name].dtype], copy=True
        )
        return dense.mT.contiguous().mT if case.inputs[name].transposed else dense

    first, *rest = map(tensor, case.inputs)
    calls = [
        bind(case, [first, *(other.clone() for other in rest)])
        for _ in range(case.copies)
    ]
    calls = list(itertools.islice(itertools.cycle(calls), case.nodes()))

    def run() -> int:
        for call in calls:
            call()
        return len(calls)

    yield "PyTorch", run
