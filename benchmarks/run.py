"""Run the benchmarks and write their tables into docs/benchmarks.md, each between its two markers."""

import argparse
import re
from pathlib import Path

import models
import pooling
import suppression
import torch

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"Measured on {name[1] if name else 'a CPU'} ({torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads){gpu}, torch {torch.__version__}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=Path, metavar="FILE", help="a real detector's, from `ablate`")
    parser.add_argument("--only", nargs="+", metavar="PART", help="suppression, pooling, models or cuda")
    args = parser.parse_args()
    parts = {
        "suppression": lambda: suppression.run(candidates=args.candidates),
        "pooling": pooling.run,
        "models": models.run,
    }
    if torch.cuda.is_available():
        parts["cuda"] = lambda: f"{pooling.run('cuda')}\n\n{models.run('cuda')}"
    for name, measure in parts.items():
        if args.only is None or name in args.only:
            text = f"{measure()}\n\n{machine()}"
            print(text, end="\n\n", flush=True)
            before, _, after = PAGE.read_text(encoding="utf-8").split(marker := f"<!-- {name} -->")
            PAGE.write_text(f"{before}{marker}\n\n{text}\n\n{marker}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
