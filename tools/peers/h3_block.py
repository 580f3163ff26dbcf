"""Times one MiniMax H3 transformer block in diffusers, at the released width with random weights, and prints JSON.

The AdaLN projection depends on the timestep alone and Dipper computes it ahead, so it is timed apart from the block.

    python tools/peers/h3_block.py ROWS [ROWS ...] [--device cuda] [--dtype bfloat16] [--threads N] [--compile]
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial

import diffusers
import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3RotaryPosEmbed, MiniMaxH3TransformerBlock

WIDTH = 5376
TIME_WIDTH = 2688
# A run from text has a video and an audio timestep at each step, and a modulation for each of three kinds of row.
TIMESTEPS = 2
TAGS = 3


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not 1 or more")
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=positive, nargs="+", help="sequence lengths; each gives one line")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads(), help="default: torch's choice")
    parser.add_argument("--compile", action="store_true", help="run the block through torch.compile")
    parser.add_argument("--warmups", type=positive, default=2, help="untimed calls, which include compiling")
    parser.add_argument("--repeats", type=positive, default=9, help="timed calls")
    arguments = parser.parse_args()
    if not torch.get_device_module(arguments.device).is_available():
        parser.error(f"torch finds no {arguments.device} device; choose another with --device")
    return arguments


def random_block(device: str, dtype: torch.dtype) -> torch.nn.Module:
    # Built without storage, so that a float32 copy of 2.6 GB never exists beside a narrower one.
    with torch.device("meta"):
        block = MiniMaxH3TransformerBlock(
            hidden_size=WIDTH,
            num_attention_heads=56,
            attention_head_dim=128,
            ffn_dim=14336,
            time_embed_dim=TIME_WIDTH,
            norm_eps=1e-5,
            qk_norm_eps=1e-5,
        )
    block = block.to(dtype).to_empty(device=device)
    for module in block.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return block.eval()


def milliseconds(call: Callable[[], object], arguments: argparse.Namespace) -> dict[str, float]:
    synchronize = torch.get_device_module(arguments.device).synchronize
    times = []
    for _ in range(arguments.warmups + arguments.repeats):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        times.append(1000 * (time.perf_counter() - start))
    times = times[arguments.warmups :]
    summary = {"median": statistics.median(times), "min": min(times), "max": max(times)}
    return {name: round(value, 3) for name, value in summary.items()}


def main() -> None:
    arguments = parse_arguments()
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)

    block = random_block(device, dtype)
    project = partial(block.adaln_proj, torch.randn(TIMESTEPS, TIME_WIDTH, device=device))
    adaln_ms, modulation = milliseconds(project, arguments), project()
    # The block now takes the projection's result where it took the projection's input.
    block.adaln_proj = torch.nn.Identity()

    for rows in arguments.rows:
        # Without a reset, torch stops compiling after a few shapes.
        torch.compiler.reset()
        forward = torch.compile(block, dynamic=False) if arguments.compile else block
        hidden = torch.randn(1, rows, WIDTH, device=device, dtype=dtype)
        modulation_of_row = torch.randint(TIMESTEPS * TAGS, (rows,), device=device)
        rotary = MiniMaxH3RotaryPosEmbed().to(device)(100 * torch.rand(rows, 3, device=device))
        result = {
            "rows": rows,
            "device": torch.cuda.get_device_name() if device == "cuda" else device,
            "dtype": arguments.dtype,
            "threads": arguments.threads,
            "compiled": arguments.compile,
            "repeats": arguments.repeats,
            "block_ms": milliseconds(partial(forward, hidden, modulation, modulation_of_row, rotary), arguments),
            "adaln_ms": adaln_ms,
            "torch": torch.__version__,
            "diffusers": diffusers.__version__,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
