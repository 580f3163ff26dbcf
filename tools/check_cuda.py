"""Runs every check and benchmark of the CUDA back end, and prints one short table.

    python3 tools/check_cuda.py [PART ...] [--folder DIR] [--peer [COMMAND]]

It needs cargo and, for two of its parts, compute-sanitizer. The benchmarks have the released shapes and random weights,
and are sized for a card with 80 GB beside 128 GB of RAM; on a smaller machine those that do not fit say so. The
checks run side by side, and then the benchmarks one by one. Each command is printed as it starts. The exit status is 1
if a check or a command failed: a missed target is only marked.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
K3 = "bench model kimi-k3 --precision int8"
# The one test that needs the card to itself.
OVERLAP = "real_refills_and_marks_do_not_wait"
ARITHMETICS = ("exact", "native")
PEER = shlex.join([sys.executable, "tools/peers/h3_block.py", "--device", "cuda", "--compile"])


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
    peer: str | None

    def dipper(self, line: str, *more: str | Path, under: str = "") -> Any:
        """The JSON result of a command, on CUDA unless it names a device."""
        words = [*under.split(), str(self.command), *line.split(), *map(str, more), "--json"]
        words += [] if "--device" in words else ["--device", "cuda"]
        return json.loads(next(line for line in run(words).splitlines() if line.startswith("{")))


def count_cases(result: Any) -> int:
    return sum(operation["cases"] for operation in result["operations"])


def operations(machine: Machine) -> Iterator[Row]:
    forms = {"this card's": "", "sm_80's": "--cuda-forms 80", "sm_86's": "--cuda-forms 86"}
    lines = [f"verify --huge --precision {precision} {flags}" for flags in forms.values() for precision in ARITHMETICS]
    with ThreadPoolExecutor(len(lines)) as pool:
        counts = pool.map(lambda line: count_cases(machine.dipper(line)), lines)
        for name in forms:
            yield Row(f"Operations, in {name} forms", f"{sum(next(counts) for _ in ARITHMETICS)} cases", "", "passed")


def sanitize(machine: Machine, tool: str) -> Iterator[Row]:
    """The sanitizer keeps one core busy, so the operations are dealt out to several of them."""
    listed = machine.dipper("verify --quick --precision native --device cpu")["operations"]
    names = [operation["operation"] for operation in sorted(listed, key=lambda operation: operation["cases"])]
    hands = max(1, (os.cpu_count() or 1) // 3)
    lines = [
        f"verify --quick --precision {precision} --only {','.join(names[hand::hands])}"
        for hand in range(min(hands, len(names)))
        for precision in ARITHMETICS
    ]
    under = f"compute-sanitizer --tool {tool} --error-exitcode 1"
    with ThreadPoolExecutor(len(lines)) as pool:
        count = sum(pool.map(lambda line: count_cases(machine.dipper(line, under=under)), lines))
    yield Row(f"Operations under {tool}", f"{count} cases", "", "passed")


def count_tests(work: str, packages: str, chosen: list[str]) -> Row:
    output = run(["cargo", "test", "--release", *packages.split(), "--", "--ignored", *chosen])
    count = sum(int(number) for number in re.findall(r"(\d+) passed;", output))
    return Row(work, f"{count} tests", "", "passed" if count else "FAILED")


def tests(_: Machine) -> Iterator[Row]:
    """The table's tests are left out, since `operations` has their cases."""
    elsewhere = [f"--skip={name}" for name in ("tests::table::", "tests::compile::", "tests::emulator::", OVERLAP)]
    yield count_tests("The back end's tests", "-p dipper-cuda", elsewhere)


def models(_: Machine) -> Iterator[Row]:
    has_shared = (ROOT.parent / "shared").is_dir()
    work = "H3's goldens and the CPU's bits in text" + ("" if has_shared else ", without ../shared")
    yield count_tests(work, "", ["cuda"] if has_shared else ["cuda", "--skip=shared", "--skip=both_"])


def overlap(_: Machine) -> Iterator[Row]:
    yield count_tests("Copies run beside kernels", "-p dipper-cuda", [OVERLAP])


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


class Block(NamedTuple):
    """One of H3's blocks, and how many times as fast as compiled diffusers in BF16 it should be."""

    name: str
    rows: int
    flags: str
    target: float


BLOCKS = [
    Block("BF16", 1920, "--precision native", 1.05),
    Block("fp8", 1920, "--precision fp8", 1.7),
    Block("int8 in sm_86's forms", 1920, "--precision int8 --cuda-forms 86", 1.15),
    Block("BF16", 37760, "--precision native", 0.97),
    Block("fp8 with 8-bit attention", 37760, "--precision fp8 --attention int8", 1.5),
]


def time_peer(command: str) -> dict[int, float]:
    """The peer's milliseconds for each length."""
    output = run([*shlex.split(command), *sorted({str(block.rows) for block in BLOCKS})])
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {result["rows"]: result.get("compiled_ms") or result["block_ms"]["median"] for result in results}


def blocks(machine: Machine) -> Iterator[Row]:
    def time_ours() -> dict[Block, float]:
        lines = {block: f"bench block --rows {block.rows} --repeats 2 {block.flags}" for block in BLOCKS}
        return {block: machine.dipper(line)["dipper"]["milliseconds"]["median"] for block, line in lines.items()}

    # In the order A B B A.
    first = time_ours()
    peer = [time_peer(machine.peer) for _ in range(2)] if machine.peer else []
    last = time_ours()
    for block in BLOCKS:
        work, ours = f"H3 block in {block.name}, {block.rows:,} rows", statistics.mean([first[block], last[block]])
        if peer:
            theirs = statistics.mean(turn[block.rows] for turn in peer)
            aside = f" ({ours:.2f} against {theirs:.2f} ms)"
            yield at_least(f"{work}: over diffusers", theirs / ours, block.target, "{:.2f}x", aside)
        else:
            yield Row(work, f"{ours:.2f} ms", "see --peer")


def tile(machine: Machine) -> Iterator[Row]:
    result = machine.dipper("bench tile")
    aside = f" ({result['milliseconds']['median']:.1f} ms)"
    yield at_least("H3's video decoder, one tile", result["teraflops"], 400, "{:.0f} TFLOP/s", aside)


def large_clip(machine: Machine) -> Iterator[Row]:
    shape = "--layers 50 --rows 37810 --gpu-memory 24GiB --gpu-layers 50"
    result = machine.dipper(f"bench streaming --precision native {shape} --repeats 1")
    ratio = result["streamed_seconds"]["median"] / result["compute_seconds"]["median"]
    yield at_most("H3 at 1344x768 in 24 GiB: over the resident step", ratio, 1.05, "{:.2f}x")


def small_clip(machine: Machine) -> Iterator[Row]:
    phases = machine.dipper("bench video --precision native --width 512 --height 512 --frames 22 --steps 20")["phases"]
    yield Row("H3 in BF16 at 512x512, 22 frames, 20 steps", f"{sum(phase['seconds'] for phase in phases):.1f} s")
    for phase in phases:
        name = phase["kind"].replace("_", " ")
        yield Row(f"  {name}", f"{phase['seconds']:.2f} s ({phase['loading_seconds']:.2f} s loading)")


Part = Callable[[Machine], Iterator[Row]]
SIDE_BY_SIDE: dict[str, Part] = {
    "operations": operations,
    "tests": tests,
    "models": models,
    "bits": slice_bits,
    "memcheck": partial(sanitize, tool="memcheck"),
    "racecheck": partial(sanitize, tool="racecheck"),
}
ALONE: dict[str, Part] = {
    "overlap": overlap,
    "resident": resident,
    "ram": from_ram,
    "prefill": prefill,
    "disk": from_disk,
    "granite": granite,
    "block": blocks,
    "tile": tile,
    "large-clip": large_clip,
    "small-clip": small_clip,
}
PARTS = SIDE_BY_SIDE | ALONE


def run_part(name: str, command: Path, arguments: argparse.Namespace) -> list[Row]:
    rows, started = [], time.monotonic()
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as folder:
        try:
            for row in PARTS[name](Machine(command.resolve(), Path(folder), arguments.peer)):
                rows.append(row)
        except Failure as failure:
            rows.append(Row(name, "", "", f"FAILED: {failure}"))
    results = "; ".join(row.result or row.verdict for row in rows)
    print(f"{name}, after {time.monotonic() - started:.0f} s: {results}", file=sys.stderr, flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these of: {', '.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "target", help="where 35 GB of weights lie for a while")
    parser.add_argument("--dipper", type=Path, help="this binary, in place of one that cargo builds")
    parser.add_argument(
        "--peer",
        nargs="?",
        const=PEER,
        metavar="COMMAND",
        help="time diffusers' block too: with tools/peers/h3_block.py, or another command that takes the lengths",
    )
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
    chosen, one = arguments.parts or PARTS, partial(run_part, command=command, arguments=arguments)
    with ThreadPoolExecutor(len(SIDE_BY_SIDE)) as pool:
        rows += [row for part in pool.map(one, [name for name in SIDE_BY_SIDE if name in chosen]) for row in part]
    rows += [row for name in ALONE if name in chosen for row in one(name)]

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return int(any(row.verdict.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
