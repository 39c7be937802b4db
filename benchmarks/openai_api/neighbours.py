"""What one tenant's heaviest texts cost: another tenant's wait, and the worker's CPU and memory."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import met, print_table
from benchmarks.servers import scratch
from tests.frontends.openai.setting import MODELS
from tests.support.servers import FEW_THREADS, Gateway, Triton

BERT = "cross-encoder/ms-marco-MiniLM-L6-v2"
SETTINGS = {
    "bert": {"tokenizer": BERT, "pooling": "mean", "probe": "off"},
    "cross": {"tokenizer": BERT, "probe": "off"},
    "vllm": {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "probe": "off"},
}
CHAT, EMBEDDINGS, MB = "/v1/chat/completions", "/v1/embeddings", 10**6


def prose(size):
    return ("The gateway checks each request. " * (size // 33 + 1))[:size]


def chat(*contents):
    return CHAT, {"model": "vllm", "messages": [{"role": "user", "content": c} for c in contents]}


def embed(texts, **more):
    return EMBEDDINGS, {"model": "bert", "input": texts, **more}


def rerank(query, documents):
    return "/v1/rerank", {
        "model": "cross",
        "query": query,
        "documents": documents,
        "truncate": True,
    }


def parts(count):
    return chat(*[[{"type": "text", "text": "a"}] * 1000] * (count // 1000))


def rare_characters(count):
    return "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9000), k=count)))


# Each with how many are sent at once.
CASES = {
    "Rerank, 12 KB query, 10,000 documents": (4, lambda: rerank(prose(12_000), ["a"] * 10_000)),
    "2,048 texts of 20 KB": (4, lambda: embed([prose(20_000)] * 2048, truncate=True)),
    "Chat of 1,900,000 rare characters": (4, lambda: chat(rare_characters(1_900_000))),
    "Chat of 96 MB": (1, lambda: chat(prose(96 * MB))),
    "Chat of 96 MB with an emoji": (1, lambda: chat(prose(96 * MB) + "🐈")),
    "Chat of 96 MB in 9,600 messages": (1, lambda: chat(*[prose(10_000) + "🐈"] * 9600)),
    "Chat of 300,000 parts": (1, lambda: parts(300_000)),
    "Chat of 200,000 parts": (1, lambda: parts(200_000)),
    "Prompt of 96 MB": (
        1,
        lambda: ("/v1/completions", {"model": "vllm", "prompt": prose(96 * MB)}),
    ),
    "One text of 96 MB": (1, lambda: embed(prose(96 * MB))),
    "1,000,000 documents": (1, lambda: rerank("a", ["a"] * MB)),
}


def peak_mb(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


def measure(gateway, at_once, path, document):
    def post(tenant, path, body):
        headers = {"Authorization": f"Bearer {tenant}-key", "X-Timeout-Ms": "15000"}
        return gateway.http.post(path, content=body, headers=headers).status_code

    def light_wait():
        waits = []
        for path, document in chat("Hello"), embed("Hello"):
            began = time.monotonic()
            status = post("light", path, json.dumps(document))
            waits.append(time.monotonic() - began if status == 200 else float("inf"))
        return max(waits)

    light_wait()  # loads the tokenizers
    [worker], body = gateway.workers(), json.dumps(document, ensure_ascii=False).encode()
    cpu, memory, waits = sum(worker.cpu_times()[:2]), peak_mb(worker), []
    with ThreadPoolExecutor(at_once) as pool:
        heavy = [pool.submit(post, "heavy", path, body) for _ in range(at_once)]
        while not (waits and all(each.done() for each in heavy)):
            time.sleep(0.1)
            waits.append(light_wait())
    return [
        ", ".join(sorted({str(each.result()) for each in heavy})),
        f"{sum(worker.cpu_times()[:2]) - cpu:.1f}",
        str(peak_mb(worker) - memory),
        f"{max(waits):.2f}",
        met(max(waits) < 1),
    ]


def run(*_):
    """Each case has a new gateway, since a process's peak of memory never falls."""
    rows, models = [], {name: MODELS[name] for name in SETTINGS}
    with scratch() as folder, Triton(folder / "triton", models, FEW_THREADS) as triton:
        tenants = {name: {"keys_file": str(folder / name)} for name in ("heavy", "light")}
        for name in tenants:
            (folder / name).write_text(f"{name}-key")
        for title, (at_once, make) in CASES.items():
            with Gateway(folder / "gateway", triton, models=SETTINGS, tenants=tenants) as gateway:
                rows.append([title, str(at_once), *measure(gateway, at_once, *make())])
    head = ["One tenant sends", "At once", "Status", "Worker's CPU, s", "Added memory, MB"]
    print_table([*head, "The other's longest wait, s", "Within 1 s"], rows, "Heavy texts")
