"""The time from a process's start to its first token: `ircomp generate` beside llama.cpp.

    python bench first-token SOURCE PEER.gguf [--precision int8] [--threads N]

SOURCE is any checkpoint. llama.cpp runs PEER.gguf through `llama-cpp-python`, which is the build
that bench/decode.py races. Both get the same text, to which ircomp adds the chat template. The time
ends with the first byte that they print. A first run of each, which fills ircomp's cache and the
system's, does not count. The exit status is 1 if ircomp takes over 1.5 times as long.
"""

import argparse
import json
import subprocess
import sys
import time

PROMPT = (
    "You are a helpful assistant who answers in plain words, and briefly.\n"
    "Question: Why is the sky blue by day, and red in the evening?\nAnswer:"
)
PEER = """
import sys
from llama_cpp import Llama

file, threads, prompt = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = Llama(file, n_ctx=2048, n_threads=threads, n_threads_batch=threads, verbose=False)
token = next(model.generate(model.tokenize(prompt.encode()), temp=0))
print(model.detokenize([token]), flush=True)
"""
LIMIT = 1.5


def seconds_to_first_byte(command: list[str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        first = child.stdout.read(1)
        seconds = time.perf_counter() - began
        complaint = child.communicate()[1]
    if child.returncode or not first:
        sys.exit(complaint.decode())
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("peer")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--threads", default="1")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    flags = ["--precision", args.precision, "--threads", args.threads, "--max-tokens", "1"]
    commands = {
        "ircomp": [sys.executable, "-m", "ircomp", "generate", args.source, PROMPT, *flags],
        "llama.cpp": [sys.executable, "-c", PEER, args.peer, args.threads, PROMPT],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(1 + args.rounds):
        for name, command in commands.items():
            times[name].append(seconds_to_first_byte(command))
    row = {name: round(min(each[1:]), 3) for name, each in times.items()}
    ratio = round(row["ircomp"] / row["llama.cpp"], 2)
    print(json.dumps(row | {"ratio": ratio}))
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
