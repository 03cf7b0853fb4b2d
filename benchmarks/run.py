"""Run the benchmarks and write their tables into docs/benchmarks.md, each between its two markers."""

import argparse
import re
from pathlib import Path

import ablation
import commands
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
    add = parser.add_argument
    add("--run", type=Path, help="a run of `fit --config`; without one, models have random weights")
    add("--data", type=Path, metavar="PATH", help="its dataset; without one, pictures are generated")
    add("--only", nargs="+", metavar="PART", help="suppression, pooling, models, commands, ablation or cuda")
    args = parser.parse_args()
    runs, candidates = ([args.run], args.run / "ablation" / "candidates.npz") if args.run else ([], None)
    parts = {
        "suppression": lambda: suppression.run(False, candidates, PAGE.with_name("speed.png")),
        "pooling": pooling.run,
        "models": lambda: models.run("cpu", runs, args.data),
        "ablation": ablation.run,
    }
    if args.run:
        parts["commands"] = lambda: commands.run(args.run, args.data)
    if torch.cuda.is_available():
        parts["cuda"] = lambda: "\n\n".join(
            [models.run("cuda", runs, args.data), pooling.run("cuda"), suppression.on_cuda()]
        )
    if unknown := set(args.only or ()) - set(parts):
        parser.error(f"cannot run {', '.join(unknown)}: `commands` needs --run, and `cuda` a GPU")
    for name, measure in parts.items():
        if args.only is None or name in args.only:
            text = f"{measure()}\n\n{machine()}"
            print(text, end="\n\n", flush=True)
            before, _, after = PAGE.read_text(encoding="utf-8").split(marker := f"<!-- {name} -->")
            PAGE.write_text(f"{before}{marker}\n\n{text}\n\n{marker}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
