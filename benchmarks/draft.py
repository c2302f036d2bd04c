"""What a draft model saves one stream of ordinary chat, beside llama.cpp, and what it costs 16 clients.

python -m benchmarks.draft PEER_FOLDER IK_FOLDER
"""

import argparse
import re
import subprocess
import time
from functools import partial
from itertools import cycle, product
from pathlib import Path

from transformers import AutoTokenizer

import tprank
from benchmarks.contenders import LlamaCpp
from benchmarks.report import LARGE_MODEL, Report, alternate, fastest
from tprank.client import measure

TARGET, DRAFT = LARGE_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why do the seasons change?",
    "Write a polite email that asks my landlord to mend the heating.",
    "Write a Python function that merges two sorted lists.",
    "Suggest what to see on a weekend in Lisbon.",
    "Tell a short story about a lighthouse keeper who finds a strange bottle.",
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
TOKENS = 64


def answer_speed(client, chats, temperature=0):
    """Tokens a second of the next chat's answer, from asking for it."""
    start = time.perf_counter()
    answer = client.chat(next(chats), max_tokens=TOKENS, temperature=temperature, seed=0)
    return answer.completion_tokens / (time.perf_counter() - start)


def gguf(folder, model, kind):
    return folder / f"{model.rpartition('/')[2]}-{kind}.gguf"


def peer_answer_speed(folder, prompts, length, confidence):
    """The same from llama.cpp, with the draft model in 8 bits as ours is."""
    models = ["-m", gguf(folder, TARGET, "BF16"), "-md", gguf(folder, DRAFT, "Q8_0"), "--spec-type", "draft-simple"]
    drafts = ["--spec-draft-n-max", length, "--spec-draft-p-min", confidence, "-t", 2, "-td", 2, "-c", 512]
    request = ["-p", next(prompts), "-n", TOKENS, "--temp", 0, "--top-k", 1, "-lv", 3]
    command = [folder / "build/bin/llama-speculative-simple", *models, *drafts, *request]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    (_, prompt_seconds), (tokens, seconds) = re.findall(r"coded +(\d+) tokens in +([\d.]+) seconds", log)
    return int(tokens) / (float(prompt_seconds) + float(seconds))


def load_speed(clients):
    prompts = [measure.random_prompt(clients[0].info()["vocab_size"], 8) for _ in clients]
    return measure.job_speed(clients, prompts, 24)


def best_peer_draft(folder):
    """The settings are tried on the first chat."""
    prompts = AutoTokenizer.from_pretrained(TARGET).apply_chat_template(
        CHATS, add_generation_prompt=True, tokenize=False
    )
    settings = product((4, 8), (0, 0.5))
    best = fastest({each: partial(peer_answer_speed, folder, cycle(prompts[:1]), *each) for each in settings})
    return partial(peer_answer_speed, folder, cycle(prompts), *best)


def compare(report, peers, ik):
    serve = partial(tprank.serve, TARGET, kv_cache_tokens=4096, quiet=True)
    with serve() as plain, serve(draft=DRAFT) as small, serve(draft=TARGET, draft_weights="int4") as own:
        servers = {"plain": plain, "small": small, "own": own}
        crowds = {name: [server.client() for _ in range(16)] for name, server in servers.items()}
        for crowd in crowds.values():
            answer_speed(crowd[0], iter([[{"role": "user", "content": "Who are you?"}]]))
        runs = {name: partial(answer_speed, crowd[0], cycle(CHATS)) for name, crowd in crowds.items()}
        runs["ik"] = partial(LlamaCpp(ik, gguf(peers, TARGET, "BF16"), True, True).decode, TOKENS)
        runs["llama.cpp"] = best_peer_draft(peers)
        runs["sampled"] = partial(answer_speed, crowds["small"][0], cycle(CHATS), 0.7)
        got = alternate(runs, len(CHATS))
        report.add_ratio("with SmolLM2-135M, over without", got["small"], got["plain"], ">=", 1.6)
        report.add_ratio("the same at temperature 0.7", got["sampled"], got["plain"], ">=", 1)
        report.add_ratio("with it, over ik_llama.cpp's plain decoding", got["small"], got["ik"], ">=", 2)
        report.add_ratio("with it, over llama.cpp with it", got["small"], got["llama.cpp"], ">=", 1.15)
        report.add_ratio("with its own int4 copy, over without", got["own"], got["plain"], ">=", 1.2)
        got = alternate({name: partial(load_speed, crowds[name]) for name in ("small", "plain")}, 3)
        report.add_ratio("16 clients with SmolLM2-135M, over without", got["small"], got["plain"], ">=", 0.97)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder with llama.cpp's build and its GGUF files")
    parser.add_argument("ik", type=Path, help="the folder with ik_llama.cpp's build")
    options, report = parser.parse_args(), Report()
    compare(report, options.peers, options.ik)
    report.exit()
