#!/usr/bin/env python3
"""Prints the tables of docs/which_mode.md. They are predictions, and nothing is trained. --plot needs matplotlib.

free     the fastest layout of each kind, when the planner chooses every parallel size
group    each tensor mode's fastest layout, when all ranks must form one tensor group
traffic  each tensor mode's memory and traffic on its default grid
"""

import argparse
import json
import subprocess
from typing import Any

from short_runs import BINARY, options, print_header, print_row

MODELS = {  # width, layers, heads, MLP, patch
    "ViT-B": (768, 12, 12, 3072, 16),
    "ViT-H": (1280, 32, 16, 5120, 14),
    "ViT-e": (1792, 56, 16, 15360, 14),
    "ViT-22B": (6144, 48, 48, 24576, 14),
}
LLAMAS = {"Llama 8B": (4096, 32, 32, 14336), "Llama 70B": (8192, 80, 64, 28672)}  # as Llama 3 has them
KINDS = ["dp or ZeRO", "with pp or sep", "1d", "2d", "2.5d", "3d"]
FLAT = "flat grid"
MODES = {
    "`1d`": "tp_mode: 1d, sequence_parallel: false",
    "`1d`, `sequence_parallel`": "tp_mode: 1d, sequence_parallel: true",
    "`2d`": "tp_mode: 2d",
    "`2.5d`": "tp_mode: 2.5d",
    "`3d`": "tp_mode: 3d",
}
GIB = 2**30

Layout = dict[str, Any]  # as `plan --json` prints it
Best = dict[str, Layout]  # the fastest layout of each kind, fastest first


def kind_of(parallel: dict[str, Any]) -> str:
    """A mode counts only with a full grid: one with a side of 1 is a simpler layout under another name."""
    if parallel["tp_size"] == 1:
        return KINDS[0] if parallel["pp_size"] == parallel["sep_size"] == 1 else KINDS[1]
    return FLAT if 1 in parallel["tp_grid"] else str(parallel["tp_mode"])


def ask(command: str, ranks: int, settings: list[str]) -> Any:
    return json.loads(subprocess.check_output([BINARY, command, "--json", f"--ranks={ranks}", *options(settings)]))


def job(model: str, batch: int, chosen: argparse.Namespace) -> list[str]:
    keys = ["hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"]
    if model in LLAMAS:
        settings = [f"model.{key}={value}" for key, value in zip(keys, LLAMAS[model], strict=True)]
        settings += ["model={type: llama, num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 8192}"]
    else:
        settings = [f"model.{key}={value}" for key, value in zip([*keys, "patch_size"], MODELS[model], strict=True)]
        settings += [f"model={{image_size: {chosen.image_size}, num_labels: 1000}}"]
    return [*settings, f"train.batch_size={batch}", "precision=bf16", f"parallel.machine={chosen.machine}"]


def predict(ranks: int, settings: list[str]) -> Best:
    best: Best = {}
    for layout in ask("plan", ranks, settings)["layouts"]:
        best.setdefault(kind_of(layout["parallel"]), layout)
    return best


def figures(layout: Layout) -> list[str]:
    """Samples per second, share of peak, and GiB."""
    rate, share, memory = layout["samples_per_second"], layout["share_of_peak"], layout["peak_bytes"]
    return [f"{rate:,.0f}", f"{share:.0%}", f"{memory / GIB:.1f}"]


def plot(path: str, title: str, results: dict[str, dict[int, Best]]) -> None:
    from matplotlib import pyplot, ticker

    size = (2.7 * len(results), 5.6)
    figure, panels = pyplot.subplots(2, len(results), figsize=size, layout="constrained", sharex=True, squeeze=False)
    rows = [("samples_per_second", 1, "samples per second"), ("share_of_peak", 0.01, "% of the GPUs' peak")]
    for column, (model, by_ranks) in enumerate(results.items()):
        for axes, (field, unit, label) in zip(panels[:, column], rows, strict=True):
            for kind, marker in zip(KINDS, "os^vDx", strict=True):
                found = {ranks: best[kind][field] / unit for ranks, best in by_ranks.items() if kind in best}
                axes.plot(list(found), list(found.values()), marker=marker, markersize=4, linewidth=1, label=kind)
            axes.set(xscale="log", ylabel=label if column == 0 else "")
            axes.set_xticks(list(by_ranks), [str(ranks) for ranks in by_ranks])
        panels[0, column].set_yscale("log")
        panels[0, column].yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        panels[0, column].yaxis.set_major_formatter("{x:,.0f}")
        panels[1, column].set_ylim(bottom=0)
        for axes in panels[:, column]:
            axes.minorticks_off()
        panels[0, column].set_title(model)
        panels[1, column].set_xlabel("GPUs")
    figure.suptitle(title)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(KINDS))
    figure.savefig(path, dpi=90)


def print_free(chosen: argparse.Namespace) -> None:
    results: dict[str, dict[int, Best]] = {model: {} for model in chosen.models}
    print_header("Model", "GPUs", "Samples/s", "Of peak", "GiB", *KINDS, "The fastest layout")
    for model, by_ranks in results.items():
        for ranks in chosen.ranks:
            best = by_ranks[ranks] = predict(ranks, job(model, chosen.batch, chosen))
            if not best:
                print_row(model, f"{ranks:,}", *[""] * (3 + len(KINDS)), "nothing fits")
                continue
            first = next(iter(best.values()))
            rate = first["samples_per_second"]
            ratios = [f"{best[kind]['samples_per_second'] / rate:.2f}" if kind in best else "" for kind in KINDS]
            print_row(model, f"{ranks:,}", *figures(first), *ratios, first["name"])
    if chosen.plot:
        title = f"{chosen.machine}, bf16, {chosen.batch:,} images of {chosen.image_size} pixels in a batch"
        plot(chosen.plot, f"Predicted, not measured: {title}", results)


def print_group(chosen: argparse.Namespace) -> None:
    ranks = 64
    print_header("Batch", "Kind", "Samples/s", "Of peak", "GiB", "Its fastest layout")
    for batch in [64, 512]:
        settings = job("ViT-22B", batch, chosen)
        rows: dict[str, Layout | None] = {}
        for label, mode in MODES.items():
            best = predict(ranks, [*settings, f"parallel={{tp_size: {ranks}, {mode}}}"])
            rows[label] = next((layout for kind, layout in best.items() if kind != FLAT), None)
        free = predict(ranks, settings)
        rows["No tensor group: dp or ZeRO"] = free.get(KINDS[0])
        rows["No constraint"] = next(iter(free.values()), None)
        for label, layout in rows.items():
            print_row(batch, label, *([*figures(layout), layout["name"]] if layout else ["", "", "", "nothing fits"]))


def print_traffic(chosen: argparse.Namespace) -> None:
    print_header("Mode", "8 ranks: state", "activations", "sent", "64 ranks: state", "activations", "sent")
    for label, mode in MODES.items():
        sizes = []
        for ranks in [8, 64]:
            settings = [*job("ViT-22B", 64, chosen), f"parallel={{tp_size: {ranks}, {mode}}}"]
            (stage,) = ask("describe", ranks, settings)["stages"]
            state = stage["parameter_bytes"] + stage["gradient_bytes"] + stage["optimizer_bytes"]
            sizes += [state, stage["activation_bytes"], stage["comm_bytes"]]
        print_row(label, *(f"{size / GIB:.1f}" for size in sizes))


def main() -> None:
    tables = {"free": print_free, "group": print_group, "traffic": print_traffic}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", choices=tables, default="free")
    parser.add_argument("--machine", default="h100")
    parser.add_argument("--image-size", type=int, default=224)
    free = parser.add_argument_group("for the table 'free'")
    free.add_argument("--batch", type=int, default=4096)
    free.add_argument("--models", nargs="+", choices=[*MODELS, *LLAMAS], default=list(MODELS))
    free.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512, 4096])
    free.add_argument("--plot", metavar="PNG")
    chosen = parser.parse_args()
    tables[chosen.table](chosen)


if __name__ == "__main__":
    main()
