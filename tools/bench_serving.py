#!/usr/bin/env python3
"""Times a server that it starts on loopback, as a client sees it. Needs only Python.

    tools/bench_serving.py reuse       the first token of a second turn, against the same prompt cold
    tools/bench_serving.py crowd       the total rate of 8 requests at once, against one at a time
    tools/bench_serving.py overhead    the server's rate, against that of `dipper run`

What follows `--` goes to Dipper, such as a model or `--precision int8`. It prints one JSON object.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Unlike each other, since texts on one subject would share more of their experts.
OPENINGS = [
    "The history of the Roman Empire begins with",
    "def merge_sort(items):\n    # Split the list",
    "To bake a good loaf of sourdough, first",
    "Die Geschichte der Stadt Hamburg beginnt",
    "Theorem. There are infinitely many primes. Proof:",
    "It was a dark night, and the old sailor",
    "The following clauses govern this lease: 1.",
    "In a living cell, proteins are made by",
]

Json = dict[str, Any]


@dataclass
class Reply:
    """A streamed reply, with the seconds from the request to its first and last text."""

    text: str
    usage: Json
    first: float
    last: float


@dataclass
class Server:
    address: str

    def ask(self, route: str, request: Json) -> Reply:
        body = json.dumps({**request, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}})
        usage: Json = {}
        text, times = "", []
        with closing(http.client.HTTPConnection(self.address)) as connection:
            started = time.perf_counter()
            connection.request("POST", route, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                sys.exit(f"{route} answered {response.status}: {response.read().decode()}")
            for line in response:
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if "error" in event:
                    sys.exit(f"{route} failed: {event['error']}")
                usage = event.get("usage") or usage
                for choice in event.get("choices", []):
                    delta = choice.get("delta", {})
                    if piece := choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                        text += piece
                        times.append(time.perf_counter() - started)
        if not times:
            sys.exit(f"{route} gave no text, so there is nothing to time")
        return Reply(text, usage, times[0], times[-1])

    def chat(self, messages: list[Json], tokens: int) -> Reply:
        return self.ask("/v1/chat/completions", {"messages": messages, "max_tokens": tokens})

    def complete(self, prompt: str, tokens: int) -> Reply:
        return self.ask("/v1/completions", {"prompt": prompt, "max_tokens": tokens})


@dataclass
class Dipper:
    program: str
    flags: list[str]

    @contextmanager
    def serve(self, *flags: str) -> Iterator[Server]:
        """A server that has answered once, so that its weights are in memory."""
        command = [self.program, "serve", "--port", "0", "--json", *flags, *self.flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                ready = process.stdout.readline() or sys.exit("the server did not start")
                server = Server(json.loads(ready)["url"].removeprefix("http://"))
                server.complete(" ".join(OPENINGS), 8)
                yield server
            finally:
                process.terminate()

    def run(self, prompt: str, tokens: int) -> Json:
        flags = ["--raw", "-p", prompt, "--max-tokens", str(tokens), "--temperature", "0", "--json", *self.flags]
        result: Json = json.loads(subprocess.check_output([self.program, "run", *flags]))
        return result


def compare(rounds: int, first: Callable[[], float], second: Callable[[], float]) -> tuple[list[float], list[float]]:
    """Measures in the order ABBA, so that a drift favours neither."""
    results = [(first(), second(), second(), first()) for _ in range(rounds)]
    return [result[at] for result in results for at in (0, 3)], [result[at] for result in results for at in (1, 2)]


def reuse(dipper: Dipper, arguments: argparse.Namespace) -> Json:
    lines = (
        f"Crate {index} holds {index * 37 % 91} lamps and is bound for dock {index % 7}." for index in range(10**6)
    )
    with dipper.serve() as server:
        # A sample tells how many lines make a conversation of the wanted length.
        sample = [next(lines) for _ in range(110)][100:]
        each = server.complete("\n".join(sample), 4).usage["prompt_tokens"] / len(sample)
        manifest = "\n".join(next(lines) for _ in range(round(arguments.prompt_tokens / each)))
        messages = [{"role": "user", "content": f"{manifest}\n\nWhat is this list about?"}]
        messages.append({"role": "assistant", "content": server.chat(messages, 24).text})
        messages.append({"role": "user", "content": "Thank you. And how many lamps does crate 120 hold?"})
        warm = server.chat(messages, 4)
    with dipper.serve() as server:
        cold = server.chat(messages, 4)
    return {
        "prompt_tokens": warm.usage["prompt_tokens"],
        "cached_tokens": warm.usage["prompt_tokens_details"]["cached_tokens"],
        "cold_seconds": cold.first,
        "warm_seconds": warm.first,
        "ratio": cold.first / warm.first,
    }


def crowd(dipper: Dipper, arguments: argparse.Namespace) -> Json:
    """Both ways answer the same prompts, and the time includes reading them."""
    with dipper.serve("--parallel", str(len(OPENINGS)), "--snapshot-memory", "0") as server:

        def rate(clients: int) -> float:
            started = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                replies = list(pool.map(lambda prompt: server.complete(prompt, arguments.tokens), OPENINGS))
            return sum(int(reply.usage["completion_tokens"]) for reply in replies) / (time.perf_counter() - started)

        alone, together = compare(arguments.rounds, lambda: rate(1), lambda: rate(len(OPENINGS)))
    return {"alone": alone, "together": together, "ratio": statistics.median(together) / statistics.median(alone)}


def overhead(dipper: Dipper, arguments: argparse.Namespace) -> Json:
    """Both rates run from the first token to the last, of the same answer."""
    with dipper.serve() as server:

        def served() -> float:
            reply = server.complete(OPENINGS[0], arguments.tokens)
            return (int(reply.usage["completion_tokens"]) - 1) / (reply.last - reply.first)

        def ran() -> float:
            return float(dipper.run(OPENINGS[0], arguments.tokens)["decode_tokens_per_second"])

        run, serve = compare(arguments.rounds, ran, served)
    return {"run": run, "serve": serve, "ratio": statistics.median(serve) / statistics.median(run)}


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (reuse, crowd, overhead)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--dipper", default=str(ROOT / "target/release/dipper"), help="the program to time")
    parser.add_argument("--prompt-tokens", type=int, default=4000, help="the length of reuse's first turn")
    parser.add_argument("--tokens", type=int, default=64, help="the length of the other answers")
    parser.add_argument("--rounds", type=int, default=1, help="how often the order ABBA is gone through")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:split])
    print(json.dumps(benchmarks[arguments.benchmark](Dipper(arguments.dipper, sys.argv[split + 1 :]), arguments)))


if __name__ == "__main__":
    main()
