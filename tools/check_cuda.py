"""Runs every check and benchmark of the CUDA back end, and prints one short table.

    python3 tools/check_cuda.py [PART ...] [--folder DIR] [--peer]

It needs cargo and, for two of its parts, compute-sanitizer. The benchmarks have the released shapes and random weights,
and are sized for a card with 80 GB beside 128 GB of RAM; on a smaller machine those that do not fit say so. Each
command is printed as it starts. The exit status is 1 if a check or a command failed: a missed target is only marked.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
K3 = "bench model kimi-k3 --precision int8"


class Row(NamedTuple):
    work: str
    result: str
    target: str = ""
    verdict: str = ""


class Failure(Exception):
    """A command could not start, or ended with an error."""


def at_least(work: str, value: float, target: float, form: str, aside: str = "") -> Row:
    return Row(
        work, form.format(value) + aside, "at least " + form.format(target), "met" if value >= target else "missed"
    )


def at_most(work: str, value: float, target: float, form: str) -> Row:
    return Row(work, form.format(value), "at most " + form.format(target), "met" if value <= target else "missed")


def run(command: list[str]) -> str:
    """What a command prints. If it fails, all of that is shown, and the error is its last line."""
    print("+", shlex.join(command), file=sys.stderr, flush=True)
    try:
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Failure(f"{command[0]}: {error.strerror}") from error
    if ended.returncode:
        said = (ended.stdout + ended.stderr).strip() or f"status {ended.returncode}"
        print(said, file=sys.stderr)
        raise Failure(said.splitlines()[-1])
    return ended.stdout


@dataclass
class Machine:
    command: Path
    folder: Path
    has_peer: bool

    def dipper(self, line: str, *more: str | Path, under: str = "") -> Any:
        """The JSON result of a command on CUDA."""
        words = [*under.split(), str(self.command), *line.split(), *map(str, more), "--device", "cuda", "--json"]
        return json.loads(next(line for line in run(words).splitlines() if line.startswith("{")))


def count_cases(result: Any) -> str:
    return f"{sum(operation['cases'] for operation in result['operations'])} cases"


def operations(machine: Machine) -> Iterator[Row]:
    for name, flags in [("this card's", ""), ("sm_80's", "--cuda-forms 80"), ("sm_86's", "--cuda-forms 86")]:
        yield Row(f"Operations, in {name} forms", count_cases(machine.dipper(f"verify --huge {flags}")), "", "passed")


def sanitize(machine: Machine, tool: str) -> Iterator[Row]:
    result = machine.dipper("verify --quick", under=f"compute-sanitizer --tool {tool} --error-exitcode 1")
    yield Row(f"Operations under {tool}", count_cases(result), "", "passed")


def tests(_: Machine) -> Iterator[Row]:
    """The table's tests are left out, since `operations` has their cases."""
    elsewhere = [f"--skip=tests::{name}::" for name in ("table", "compile", "emulator")]
    has_shared = (ROOT.parent / "shared").is_dir()
    models = ["cuda"] if has_shared else ["cuda", "--skip=shared", "--skip=both_"]
    for work, packages, chosen in [
        ("The back end's tests", "-p dipper-cuda", elsewhere),
        ("H3's goldens and the CPU's bits in text" + ("" if has_shared else ", without ../shared"), "", models),
    ]:
        output = run(["cargo", "test", "--release", *packages.split(), "--", "--ignored", *chosen])
        count = sum(int(number) for number in re.findall(r"(\d+) passed;", output))
        yield Row(work, f"{count} tests", "", "passed" if count else "FAILED")


def slice_bits(machine: Machine) -> Iterator[Row]:
    folder = machine.folder / "k3-narrow"
    shape = "--layers 4 --experts 32 --vocabulary 1024 --prompt-tokens 1 --decode-tokens 1 --repeats 1"
    machine.dipper(f"bench model kimi-k3 --precision exact {shape} --weights", folder)
    result = machine.dipper("verify --precision exact --ids", ",".join(map(str, range(12))), folder)
    difference = result["logits"]["largest_logit_difference"]
    yield Row("K3 at full width, `exact`", f"logits off by {difference:g}", "0", "FAILED" if difference else "passed")


def resident(machine: Machine) -> Iterator[Row]:
    result = machine.dipper(f"{K3} --pool device --gpu-memory 78GiB --prompt-tokens 1 --decode-tokens 16")
    rate = f" ({result['decode_tokens_per_second']:.1f} tokens/s)"
    yield at_least("K3, the kernels' ceiling: of memory's rate", result["share_of_memory_rate"], 0.7, "{:.0%}", rate)


def from_ram(machine: Machine) -> Iterator[Row]:
    result = machine.dipper(f"{K3} --pool ram --prompt-tokens 1 --decode-tokens 4 --repeats 2")
    alone, helped = result["gpu_alone"]["decode_tokens_per_second"], result["decode_tokens_per_second"]
    link = result["gpu_alone"]["experts"]["link"]["share"]
    yield at_least("K3, experts in RAM: link busy", link, 0.85, "{:.0%}", f" ({alone:.2f} tokens/s)")
    yield at_least("  with the CPU helping", helped / alone, 1.4, "{:.2f}x", f" ({helped:.2f} tokens/s)")


def prefill(machine: Machine) -> Iterator[Row]:
    result = machine.dipper(f"{K3} --pool ram --layers 5 --prompt-tokens 8192 --chunk 8192 --decode-tokens 1")
    if result["prefill_compute_seconds"] is None:
        raise Failure("the experts do not fit on the card, so the compute cannot be timed alone")
    floor = max(result["prefill_compute_seconds"], result["experts"]["prefill"]["link"]["seconds"])
    seconds = result["profile"]["prefill"]["seconds"]
    yield at_most("K3, prefill of 8,192: over transfer or compute", seconds / floor, 1.2, "{:.2f}x")
    yield at_least("  its compute", result["prefill_teraflops"], 300, "{:.0f} TFLOP/s")


def from_disk(machine: Machine) -> Iterator[Row]:
    shape = "--layers 4 --experts 448 --vocabulary 1024 --expert-cache 10% --gpu-layers 2"
    work = "--prompt-tokens 4096 --decode-tokens 16 --repeats 1"
    result = machine.dipper(f"{K3} {shape} {work} --weights", machine.folder / "k3-wide")
    for phase in ("decode", "prefill"):
        share = result["experts"][phase]["disk"]["share"]
        yield at_least(f"K3 from disk, {phase}: of the disk's rate", share, 0.85, "{:.0%}")


def granite(machine: Machine) -> Iterator[Row]:
    rate = machine.dipper("bench model granite --precision native")["decode_tokens_per_second"]
    yield at_least("Granite's shape, `native`", rate, 900, "{:.0f} tokens/s")


def block(machine: Machine) -> Iterator[Row]:
    for rows, target in [(1920, 1.05), (37760, 0.97)]:
        peer = shlex.join([sys.executable, "tools/peers/h3_block.py", str(rows), "--device", "cuda", "--compile"])
        result = machine.dipper(f"bench block --rows {rows} --repeats 2", *["--against", peer] * machine.has_peer)
        work, ours = f"H3 block, {rows:,} rows", result["dipper"]["milliseconds"]["median"]
        if machine.has_peer:
            ratio = result["other"]["milliseconds"]["median"] / ours
            yield at_least(f"{work}: over diffusers", ratio, target, "{:.2f}x", f" ({ours:.2f} ms)")
        else:
            yield Row(work, f"{ours:.2f} ms ({result['dipper']['teraflops']:.0f} TFLOP/s)", "see --peer")


def tile(machine: Machine) -> Iterator[Row]:
    result = machine.dipper("bench tile")
    aside = f" ({result['milliseconds']['median']:.1f} ms)"
    yield at_least("H3's video decoder, one tile", result["teraflops"], 400, "{:.0f} TFLOP/s", aside)


def large_clip(machine: Machine) -> Iterator[Row]:
    result = machine.dipper("bench streaming --layers 50 --rows 37810 --gpu-memory 24GiB --gpu-layers 50 --repeats 1")
    ratio = result["streamed_seconds"]["median"] / result["compute_seconds"]["median"]
    yield at_most("H3 at 1344x768 in 24 GiB: over the resident step", ratio, 1.05, "{:.2f}x")


def small_clip(machine: Machine) -> Iterator[Row]:
    phases = machine.dipper("bench video --width 512 --height 512 --frames 22 --steps 20")["phases"]
    yield Row("H3 at 512x512, 22 frames, 20 steps", f"{sum(phase['seconds'] for phase in phases):.1f} s")
    for phase in phases:
        name = phase["kind"].replace("_", " ")
        yield Row(f"  {name}", f"{phase['seconds']:.2f} s ({phase['loading_seconds']:.2f} s loading)")


PARTS: dict[str, Callable[[Machine], Iterator[Row]]] = {
    "operations": operations,
    "tests": tests,
    "bits": slice_bits,
    "memcheck": lambda machine: sanitize(machine, "memcheck"),
    "racecheck": lambda machine: sanitize(machine, "racecheck"),
    "resident": resident,
    "ram": from_ram,
    "prefill": prefill,
    "disk": from_disk,
    "granite": granite,
    "block": block,
    "tile": tile,
    "large-clip": large_clip,
    "small-clip": small_clip,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these of: {', '.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "target", help="where 35 GB of weights lie for a while")
    parser.add_argument("--dipper", type=Path, help="this binary, in place of one that cargo builds")
    parser.add_argument("--peer", action="store_true", help="time diffusers' block too; this Python must have it")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}; choose from {', '.join(PARTS)}")

    command = arguments.dipper or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/dipper"
    rows = [Row("Work", "Result", "Target on an H100")]
    try:
        if not arguments.dipper:
            run(["cargo", "build", "--release"])
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except (Failure, OSError) as error:
        parser.exit(1, f"{error}\n")
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as folder:
            try:
                for row in PARTS[name](Machine(command.resolve(), Path(folder), arguments.peer)):
                    rows.append(row)
            except Failure as failure:
                rows.append(Row(name, "", "", f"FAILED: {failure}"))

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return int(any(row.verdict.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
