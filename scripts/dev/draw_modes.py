#!/usr/bin/env python3
"""Draws docs/images/mode_NAME.svg: which ranks hold each block of X, W and Y, as docs/modes.md describes it."""

import itertools
import math
from pathlib import Path

# A matrix is "axes that split its rows / axes that split its columns", outermost first.
MODES: dict[str, tuple[dict[str, int], dict[str, tuple[str, str, str]]]] = {
    "1d": ({"tp": 4}, {"First matmul": ("/", "/ tp", "/ tp"), "Second matmul": ("/ tp", "tp /", "/")}),
    "2d": (
        {"row": 2, "col": 2},
        {
            "First matmul": ("row / col", "row / col", "row / col"),
            "Second matmul": ("row / col", "col row /", "row / col"),
        },
    ),
    "2.5d": (
        {"depth": 2, "row": 2, "col": 2},
        {
            "First matmul": ("depth row / col", "row / col", "depth row / col"),
            "Second matmul": ("depth row / col", "col row /", "depth row / col"),
        },
    ),
    "3d": (
        {"output": 2, "input": 2, "weight": 2},
        {
            "First matmul": ("weight input / output", "output weight / input", "weight output / input"),
            "Second matmul": ("weight output / input", "input weight / output", "weight input / output"),
        },
    ),
}
COLOURS = ["#2f6fd6", "#e8792b", "#1f9e77", "#c2479b", "#b8920f", "#2a9cc0", "#d64545", "#7d68c4"]
SIDE, PITCH, ROW = 128, 204, 184  # pixels: of a matrix, from one to the next, and of a matmul


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" dy=".35em"{style}>{words}</text>'


def holders(sizes: dict[str, int], rows: list[str], columns: list[str]) -> dict[tuple[int, int], list[int]]:
    """The ranks that hold each block. Ranks fill the mesh in row-major order."""
    blocks: dict[tuple[int, int], list[int]] = {}
    for rank, coordinates in enumerate(itertools.product(*map(range, sizes.values()))):
        place = dict(zip(sizes, coordinates, strict=True))
        row, column = (
            sum(place[axis] * math.prod(sizes[inner] for inner in axes[i + 1 :]) for i, axis in enumerate(axes))
            for axes in (rows, columns)
        )
        blocks.setdefault((row, column), []).append(rank)
    return blocks


def matrix(sizes: dict[str, int], name: str, splits: str, left: int, top: int) -> list[str]:
    rows, columns = (part.split() for part in splits.split("/"))
    height, width = (SIDE / math.prod(sizes[axis] for axis in axes) for axes in (rows, columns))
    grey = ' fill="#5f6b7c"'
    turned = f' transform="rotate(-90 {left - 11} {top + SIDE // 2})"'
    down, across = (
        f"{letter} over {', '.join(axes)}" if axes else f"{letter} whole"
        for letter, axes in zip({"X": "RK", "W": "KN", "Y": "RN"}[name], (rows, columns), strict=True)
    )
    parts = [
        text(left + SIDE / 2, top + SIDE + 15, name, ' font-size="16" font-weight="bold"'),
        text(left + SIDE / 2, top - 11, across, grey),
        text(left - 11, top + SIDE / 2, down, grey + turned),
    ]
    for (row, column), ranks in holders(sizes, rows, columns).items():
        x, y = left + column * width, top + row * height
        fill = COLOURS[ranks[0]] if len(ranks) == 1 else "#888"
        box = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}"'
        parts.append(f'<rect {box} fill="{fill}" fill-opacity=".18" stroke="#5f6b7c"/>')
        for i, rank in enumerate(ranks):
            middle = x + width / 2 + 24 * (i - (len(ranks) - 1) / 2)
            parts.append(f'<circle cx="{middle:g}" cy="{y + height / 2:g}" r="10" fill="{COLOURS[rank]}"/>')
            parts.append(text(middle, y + height / 2, str(rank), ' fill="#fff" font-weight="bold"'))
    return parts


def picture(sizes: dict[str, int], matmuls: dict[str, tuple[str, str, str]]) -> str:
    width, height = 3 * PITCH + 100, ROW * len(matmuls) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="Helvetica, Arial, sans-serif" font-size="12" text-anchor="middle" fill="#1c2330">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
    ]
    for line, (title, splits) in enumerate(matmuls.items()):
        top = 30 + ROW * line
        parts.append(text(62, top + SIDE / 2, title, ' font-size="14"'))
        for i, (name, sign) in enumerate([("X", "·"), ("W", "="), ("Y", "")]):
            left = 156 + PITCH * i
            parts += matrix(sizes, name, splits[i], left, top)
            parts += [text(left + SIDE + 27, top + SIDE / 2, sign, ' font-size="26"')] if sign else []
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    for mode, (mesh, pair) in MODES.items():
        (Path(__file__).resolve().parents[2] / f"docs/images/mode_{mode}.svg").write_text(picture(mesh, pair), "utf-8")
