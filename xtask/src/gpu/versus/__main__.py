"""Prints each comparison as it is made, and fails if any of dlkern's results is missing or wrong."""

import argparse
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from . import cases, model, ops
from .setup import Row, Setup


def show(row: Row, bandwidth: float) -> None:
    print(f"\n{row.case} (target: {row.target})")
    for side, figure in (row.ours | row.theirs).items():
        notes = [f"error {figure.error:.1e}"]
        if side in row.wrong():
            notes.append("WRONG")
        elif side in row.ours:
            notes += [
                f"{theirs.ns / figure.ns:.2f}x {peer}"
                for peer, theirs in row.theirs.items()
            ]
            if row.moved_bytes:
                share = row.moved_bytes / figure.ns / bandwidth
                notes.append(f"{share:.0%} of copy bandwidth")
        name = f"{'dlkern' if side in row.ours else 'PyTorch'}, {side}"
        print(f"  {name:21}{figure.ns / 1e3:12.2f} us  {', '.join(notes)}")
    for side, why in row.failures.items():
        print(f"  {side} did not run: {' '.join(why.split())[:300]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="part of a case's name")
    parser.add_argument(
        "--programs", type=Path, default=Path(), help="holds dlkern and generate"
    )
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="try this script without a GPU: tiny sizes, and PyTorch on the CPU",
    )
    arguments = parser.parse_args()
    tiny = arguments.tiny
    if not tiny and not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} finds no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    measures: dict[str, Callable[[Setup], Row]] = {
        case.name: functools.partial(ops.measure, case=case)
        for case in cases.standard(tiny)
    }
    measures |= {"process start": ops.start_up, "decoding a Llama": model.decoding}
    names = [name for name in measures if arguments.filter in name]
    if not names:
        raise SystemExit(f"no case matches; there are: {'; '.join(measures)}")

    card = "no GPU, so times mean nothing" if tiny else torch.cuda.get_device_name()
    rows, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        device = "cpu" if tiny else "cuda"
        setup = Setup(arguments.programs.resolve(), Path(scratch), device, tiny)
        bandwidth = ops.copy_bandwidth(setup)
        print(f"{card}; PyTorch {torch.__version__}; a copy moves {bandwidth:.0f} GB/s")
        about = {"card": card, "torch": torch.__version__, "copy_gb_s": bandwidth}
        for name in names:
            # Time on a card is scarce, so one failure does not stop the rest.
            try:
                row = measures[name](setup)
            except (RuntimeError, ImportError) as failure:
                row = Row(name, "none", failures={"portable": str(failure)})
            torch.cuda.empty_cache()
            show(row, bandwidth)
            failed += [f"{name} ({side})" for side in row.wrong()]
            rows.append(dataclasses.asdict(row))
            if arguments.json:
                arguments.json.write_text(json.dumps({**about, "rows": rows}, indent=1))
    if failed:
        raise SystemExit(f"\nFAILED: {'; '.join(failed)}")


main()
