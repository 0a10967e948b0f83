"""Checks the bundle on this machine's GPUs. Run it with a Python that has PyTorch.

Each part can be run, and run again, alone. It prints its failures and figures, and writes them to a report.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PARTS = ["correctness", "nccl", "sanitizers", "speed", "compiled", "language", "accuracy"]
MINUTES = 8.5  # the most that a part's limits add up to
SKIPPED = 77
ALL_PASSED = "All tests passed"  # Catch2 2 also succeeds when its filter matches nothing


@dataclass
class Check:
    name: str
    words: list[str]
    seconds: float  # at most
    shows: str = ""  # a pattern for the lines that are printed when it passes, of which there must be one


def environment(device: str) -> dict[str, str]:
    """PyTorch's copies of NVIDIA's libraries come first, since it may not load on the toolkit's."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [os.environ.get("LD_LIBRARY_PATH", "")]
    for place in map(Path, filter(None, sys.path)):
        folders += map(str, [*place.glob("nvidia/*/lib"), *place.glob("torch/lib")])
    if any(Path(sys.prefix).glob("lib/libcudnn.so*")):
        folders.append(str(Path(sys.prefix) / "lib"))
    folders.append(str(toolkit / "lib64"))
    return os.environ | {
        "PATH": f"{os.environ['PATH']}:{toolkit / 'bin'}",
        "LD_LIBRARY_PATH": ":".join(filter(None, folders)),
        "PYTHONUNBUFFERED": "1",
        "VIT_TEST_DEVICE": device,
        "VIT_TRAIN": str(ROOT / "bin/vit_train"),
        "VIT_MPIRUN": str(ROOT / "bin/mpirun"),
    }


def list_checks(part: str, options: argparse.Namespace) -> list[Check]:
    """The limits allow a second for each of cuDNN's plans, and minutes for a cold torch.compile."""
    on_gpu = options.device == "cuda"
    tests = str(ROOT / "bin/vit_tests")
    kernels = "[kernels],[gpu]" if on_gpu else "[kernels]"

    def script(name: str, *words: str) -> list[str]:
        return [sys.executable, str(ROOT / name), *words]

    def steps(name: str, suite: str, seconds: float) -> Check:
        return Check(name, script("tests/cuda/test_steps.py", "-v", suite), seconds, "^(device|route) |^OK")

    def sanitize(name: str, flags: list[str], selection: str, seconds: float) -> Check:
        words = ["compute-sanitizer", "--target-processes=all", "--error-exitcode=1", *flags, tests, selection]
        return Check(name, words, seconds, ALL_PASSED)

    def race(name: str, model: str, variants: list[str], seconds: float) -> Check:
        words = script("beside_pytorch.py", f"--device={options.device}", f"--model={model}")
        words += ["--steps=40" if model == "small" and on_gpu else "--steps=12", "--variants", *variants]
        return Check(name, words if on_gpu else [*words, "--precision=fp32"], seconds, r"^(\||device|route) ")

    if part == "correctness":
        first = [steps("Routes, against the CPU", "Routes", 60)] if on_gpu else []
        return [
            *first,
            Check("Kernels", [tests, kernels], 90, ALL_PASSED),
            steps("Each mode against the CPU", "Steps", 360),
        ]
    if part == "nccl" and on_gpu:
        return [steps("NCCL and graphs on one card", "NcclOnOneCard", 180)]
    if part == "sanitizers" and on_gpu:
        # Memcheck would count the errors that the libraries get from the driver, and handle, while they start.
        # Racecheck is slow, and only these tests reach kernels of ours that have shared memory.
        sharing = ",".join(f"[kernels]*{word}*" for word in ("LayerNorm", "sums", "entropy", "AdamW", "epilogue"))
        return [
            sanitize("Memory errors", ["--tool=memcheck", "--report-api-errors=no"], kernels, 310),
            sanitize("Races", ["--tool=racecheck", "--kernel-name=kns=3vit"], f"{sharing},[gpu]*LayerNorm*", 200),
        ]
    if part == "speed":
        small = race("The small model beside eager PyTorch", "small", ["eager"], 130)
        if not on_gpu:
            return [small]
        routes = Check("Routes and bytes at full size", [tests, "[routes]"], 200, f"{ALL_PASSED}| bytes for each")
        return [routes, small, race("ViT-B/16 beside eager PyTorch", "base", ["eager"], 180)]
    if part == "compiled":
        variants = ["compiled", "graphs"] if on_gpu else ["compiled"]
        small = race("The small model beside compiled PyTorch", "small", variants, 200)
        return [small, race("ViT-B/16 beside compiled PyTorch", "base", variants, 310)] if on_gpu else [small]
    if part == "language":
        races = [
            race("GPT-2 beside compiled PyTorch", "gpt2", ["compiled"], 160),
            race("A Llama of 1.2B beside compiled PyTorch", "llama", ["compiled"], 240),
        ]
        return [steps("GPT-2 and Llama against the CPU", "LanguageModels", 110), *(races if on_gpu else [])]
    if part == "accuracy":
        words = script("train_recipe.py", str(ROOT / "recipes" / f"{options.recipe}.yaml"), str(options.cifar))
        words += [f"--device={options.device}", f"--seconds={60 * options.minutes * 0.9:.0f}"]
        words += [f"--epochs={options.epochs}"] if options.epochs else []
        words += [f"--set={setting}" for setting in options.set]
        return [Check("Accuracy", words, 60 * MINUTES, "^(device|route|plan|result) ")]
    return []


def run(check: Check, seconds: float, variables: dict[str, str]) -> tuple[str, str]:
    """Returns the result and the output."""
    if shutil.which(check.words[0], path=variables["PATH"]) is None:
        return "not run", f"{check.words[0]} is not on the PATH"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(check.words, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            result = {0: "passed", SKIPPED: "not run"}.get(process.wait(seconds), "FAILED")
        except subprocess.TimeoutExpired:
            result = "out of time"
        finally:
            if process.poll() is None:
                for ending in (signal.SIGTERM, signal.SIGKILL):  # the first lets mpirun end its ranks
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, ending)
                    time.sleep(2)
                process.wait()
        log.seek(0)
        output = log.read()
    if result == "passed" and not re.search(check.shows, output, re.MULTILINE):
        return "FAILED", f"{output}\nno line matches {check.shows}"
    return result, output if result != "FAILED" else f"{output}\nits exit status was {process.returncode}"


def run_part(part: str, options: argparse.Namespace) -> bool:
    report = options.report.with_stem(f"{options.report.stem}_{part}")
    table = [f"# vit_train on {options.device}: {part}\n\n| Check | Result | Seconds |\n| --- | --- | --- |"]
    details, passed = [], True
    for check in list_checks(part, options):
        if options.only and options.only.lower() not in check.name.lower():
            continue
        start = time.monotonic()
        result, output = run(check, check.seconds * options.minutes / MINUTES, environment(options.device))
        seconds = time.monotonic() - start
        table.append(f"| {check.name} | {result} | {seconds:.0f} |")
        details.append(f"\n## {check.name}\n\n```\n$ {shlex.join(check.words)}\n{output[-100_000:].strip()}\n```")
        report.write_text("\n".join([*table, *details, ""]))
        passed = passed and result == "passed"
        figures = dict.fromkeys(line for line in output.splitlines() if re.search(check.shows, line))
        print(f"{check.name}: {result}, in {seconds:.0f} s")
        for line in figures if result == "passed" else output[-2500:].splitlines():
            print("   ", line)
        sys.stdout.flush()
    if details:
        print(f"{part}: {'passed' if passed else 'NOT PASSED'}; the report is in {report}\n", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default, the first")
    parser.add_argument("--only", metavar="WORDS", help="runs only the checks with these in their name")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the bundle without a GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"), help="a part's name goes before .md")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for each part; its checks' limits follow it")
    parser.add_argument("--list", action="store_true", help="prints the checks and their limits, and runs none")
    accuracy = parser.add_argument_group("accuracy")
    accuracy.add_argument("--cifar", type=Path, help="the folder of CIFAR-10")
    recipes = sorted(path.stem for path in ROOT.glob("recipes/*.yaml"))
    accuracy.add_argument("--recipe", choices=recipes, default="vit_lite_7_4")
    accuracy.add_argument("--epochs", type=int, help="if they do not fit the time, the same command continues the run")
    accuracy.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the recipe")
    options = parser.parse_args()

    parts = options.parts or PARTS[:1]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if options.minutes <= 0:
        parser.error("--minutes must be above 0")
    checks = [(part, check) for part in parts for check in list_checks(part, options)]
    if options.list:
        for part, check in checks:
            print(f"{part}: {check.name}: {check.seconds * options.minutes / MINUTES:.0f} s")
        return 0
    if "accuracy" in parts and options.cifar is None:
        parser.error("the accuracy part needs --cifar FOLDER")
    if not any((options.only or "").lower() in check.name.lower() for _, check in checks):
        parser.error("no check is selected; --list shows them")
    results = [run_part(part, options) for part in parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
