"""python -m benchmarks.openai_api [embeddings] [streams] [neighbours]"""

import argparse
import shutil
from pathlib import Path

from benchmarks.measure import print_machine
from benchmarks.openai_api import embeddings, neighbours, streams
from benchmarks.servers import scratch
from benchmarks.throughput.work import triton_for
from tests.support.servers import Gateway

ROOT = Path(__file__).parents[2]
PARTS = {"embeddings": embeddings.run, "streams": streams.run, "neighbours": neighbours.run}


def add_model(triton, name, code, config):
    folder = triton.repository / name
    (folder / "1").mkdir(parents=True)
    shutil.copy(ROOT / f"benchmarks/models/{code}.py", folder / "1/model.py")
    shutil.copy(config, folder / "config.pbtxt")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.openai_api")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=2, help="of one round of embeddings")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print_machine()
    with scratch() as folder:
        triton = triton_for(folder, "embed")
        add_model(triton, "free", "free_vectors", triton.repository / "embed/config.pbtxt")
        add_model(triton, "engine", "token_engine", ROOT / "examples/models/writer/config.pbtxt")
        models = {name: {"merge": True} for name in ("embed", "free")}
        models["engine"] = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        with triton, Gateway(folder / "gateway", triton, models=models) as gateway:
            for part in options.parts or PARTS:
                PARTS[part](triton, gateway, options)


if __name__ == "__main__":
    main()
