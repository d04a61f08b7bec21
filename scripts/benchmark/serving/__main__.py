"""Measures the server on the CPU, beside llama.cpp over RPC, and prints a Markdown table. Linux only.

    python -m scripts.benchmark.serving [--llama FOLDER --f32 FILE --q8 FILE] [--rounds N] [PART ...]

It needs ddpctl[serve]. The parts `one`, `many` and `first` also need llama.cpp, built for this CPU with -DGGML_RPC=ON,
and the model as its convert_hf_to_gguf.py writes it with --outtype f32 and q8_0.
"""

import argparse
import os
from pathlib import Path

from launcher.contract.events import ignore
from launcher.models.source import download, open_folder, open_hub
from scripts.benchmark.serving import parts
from scripts.benchmark.serving.servers import Setup

BESIDE_LLAMA = {"one": parts.one_request, "many": parts.many_requests, "first": parts.first_token}
PARTS = {**BESIDE_LLAMA, "copy": parts.copying, "memory": parts.memory, "perplexity": parts.perplexity}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="holds llama-server and ggml-rpc-server")
    parser.add_argument("--f32", type=Path, metavar="FILE", help="the model as GGUF in float32")
    parser.add_argument("--q8", type=Path, metavar="FILE", help="the model as GGUF in Q8_0")
    parser.add_argument("--rounds", type=int, default=3, help="the table shows their medians")
    parser.add_argument("--soak", type=int, default=1000, help="short requests in the part `memory`")
    options = parser.parse_args()
    chosen = options.parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    files = {name: file for name, file in (("float32", options.f32), ("8 bits", options.q8)) if file}
    if set(chosen) & set(BESIDE_LLAMA) and not (options.llama and files):
        parser.error(f"{', '.join(BESIDE_LLAMA)} need --llama, and --f32 or --q8")
    local = os.path.isdir(options.model)
    source = open_folder(Path(options.model)) if local else download(open_hub(options.model), ignore)
    setup = Setup(source.folder, source.checkpoint.layers, options.llama, files, options.rounds, options.soak)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start, medians of {options.rounds}\n")
    print("| Work | ddpctl | Compared with | Ratio |\n|---|---|---|---|")
    for name in chosen:
        for row in PARTS[name](setup):
            print(f"| {' | '.join(row)} |", flush=True)


main()
