"""Times one op on every side, on the same values, and checks each result."""

import itertools
import statistics
import subprocess
import sys
import time

import torch
from safetensors.torch import load_file, save_file

from .cases import Case, Function
from .setup import VARIANTS, Figure, Row, Setup, error_of

# Inputs that take turns fill this much: five times the cache of an H100.
PAST_CACHE_BYTES = 256 << 20
# As in `dlkern run --copies`.
BATCHES = 5
# Calls in a batch. Those that time the host must all fit the driver's queue.
REPEAT = {"host": 200, "bandwidth": 50, "arithmetic": 10}


def copies_of(setup: Setup, tensors: list[torch.Tensor]) -> int:
    return 2 if setup.tiny else -(-PAST_CACHE_BYTES // sum(t.nbytes for t in tensors))


def timed(
    setup: Setup, function: Function, inputs: list[torch.Tensor], bound: str
) -> float:
    """The median nanoseconds of a call, measured as `dlkern run --copies` does."""
    copies = 1 if bound == "host" else copies_of(setup, inputs)
    turns = itertools.cycle([[t.clone() for t in inputs] for _ in range(copies)])
    on_card, repeat, times = setup.device == "cuda", REPEAT[bound], []
    for _ in range(BATCHES):
        function(*next(turns))
        if on_card:
            first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            first.record()
        start = time.perf_counter_ns()
        for tensors in itertools.islice(turns, repeat):
            function(*tensors)
        elapsed: float = time.perf_counter_ns() - start
        if on_card:
            last.record()
            last.synchronize()
            elapsed = elapsed if bound == "host" else 1e6 * first.elapsed_time(last)
        times.append(elapsed / repeat)
    return statistics.median(times)


def copy_bandwidth(setup: Setup) -> float:
    """The bytes that a copy reads and writes in a nanosecond."""
    source = torch.rand(1 << (10 if setup.tiny else 26), device=setup.device)
    return 2 * source.nbytes / timed(setup, torch.clone, [source], "bandwidth")


def random_q4_0(
    shape: tuple[int, ...], device: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Random blocks as rows of bytes, and the values that they stand for."""
    blocks = (shape[0], shape[1] // 32)
    scales = (torch.rand(*blocks, 1, device=device) / 8 + 0.01).half()
    codes = torch.randint(256, (*blocks, 16), dtype=torch.uint8, device=device)
    values = (torch.cat((codes & 15, codes >> 4), -1).double() - 8) * scales
    packed = torch.cat((scales.view(torch.uint8), codes), -1)
    return packed.flatten(1), values.flatten(1)


def outputs(function: Function, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    result = function(*inputs)
    return list(result) if isinstance(result, tuple) else [result]


def measure(setup: Setup, case: Case) -> Row:
    stored = {
        name: torch.randn(shape, device=setup.device, dtype=torch.bfloat16)
        for name, shape in case.inputs.items()
    }
    exact = {name: tensor.double() for name, tensor in stored.items()}
    if "format" in case.attributes:
        stored["weight"], exact["weight"] = random_q4_0(
            case.inputs["weight"], setup.device
        )
    wanted = outputs(case.function, list(exact.values()))
    inputs = [tensor.bfloat16() for tensor in exact.values()]
    del exact

    def error(results: list[torch.Tensor]) -> float:
        errors = [error_of(*pair) for pair in zip(results, wanted, strict=True)]
        # Unlike Python's `max`, this one keeps a NaN.
        return float(torch.tensor(errors).max())

    row = Row(case.name, case.target)
    if case.bound == "bandwidth":
        written = sum(2 * tensor.numel() for tensor in wanted)
        row.moved_bytes = written + sum(tensor.nbytes for tensor in stored.values())
    source, result = setup.scratch / "in", setup.scratch / "out"
    save_file(stored, source)
    on_host = case.bound == "host"
    words = [
        f"--in={source}",
        f"--out={result}",
        f"--repeat={2 if setup.tiny else REPEAT[case.bound]}",
        f"--copies={1 if on_host else copies_of(setup, list(stored.values()))}",
        *(f"--attr={key}={value}" for key, value in case.attributes.items()),
    ]
    for variant in case.variants:
        route = f"--route={VARIANTS[variant][0]}"
        try:
            report = setup.dlkern(variant, "dlkern", "run", case.op, route, *words)
            results = [tensor for _, tensor in sorted(load_file(result).items())]
            ns = report["host_ns" if on_host else "device_ns"]
            row.ours[variant] = Figure(ns, error(results))
        except RuntimeError as failure:
            row.failures[variant] = str(failure)
    for peer, function in {"eager": case.function, **case.peers}.items():
        # A card, or a machine with no compiler, may lack one of PyTorch's back ends.
        try:
            off = error(outputs(function, inputs))
            row.theirs[peer] = Figure(timed(setup, function, inputs, case.bound), off)
        except RuntimeError as failure:
            row.failures[peer] = str(failure)
    return row


def start_up(setup: Setup) -> Row:
    """From starting a process until it has added two vectors on the device, and ended."""
    source, result = setup.scratch / "in", setup.scratch / "out"
    a = torch.arange(4.0)
    save_file({"a": a, "b": a.clone()}, source)
    code = f"import torch; a = torch.arange(4.0, device={setup.device!r}); print(*(a + a).tolist())"
    ours, theirs = [], []
    for _ in range(1 if setup.tiny else 3):
        start = time.perf_counter_ns()
        setup.dlkern(
            "portable", "dlkern", "run", "add", f"--in={source}", f"--out={result}"
        )
        middle = time.perf_counter_ns()
        printed = subprocess.check_output([sys.executable, "-c", code])
        ours.append(middle - start)
        theirs.append(time.perf_counter_ns() - middle)
    row, want = Row("process start to the first result", "5x eager"), 2 * a.double()
    row.ours["portable"] = Figure(
        statistics.median(ours), error_of(load_file(result)["out"], want)
    )
    sums = torch.tensor([float(word) for word in printed.split()])
    row.theirs["eager"] = Figure(statistics.median(theirs), error_of(sums, want))
    return row
