#!/usr/bin/env python3
"""Writes what the code knows of each config key into docs/config.md, and makes configs/schema.json.

The manual's Meaning column is not generated, and becomes the schema's descriptions. Its Takes and Default columns
come from `vit_train keys`. A new row needs only its first and last cells.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
LARGE = 1 << 20  # upper bounds from here on only guard arithmetic, and the manual leaves them out
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def in_words(schema: Schema) -> str:
    if "anyOf" in schema:
        return ", or ".join(map(in_words, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(f"`{name}`" for name in schema["enum"])
    if schema["type"] == "array":
        return f"list of {schema.get('minItems', '')}".rstrip() + f" ({in_words(schema['items'])})"
    bounds = [f"{sign} {schema[name]}" for name, sign in BOUNDS.items() if schema.get(name, LARGE) < LARGE]
    noun = {"null": "`null`", "string": "text"}.get(schema["type"], schema["type"])
    return f"{noun} {', '.join(bounds)}".rstrip()


def from_yaml(text: str) -> Any:
    """Reads a value as the trainer prints it."""
    try:
        return json.loads(text)
    except ValueError:
        return [from_yaml(item) for item in text[1:-1].split(", ")] if text.startswith("[") else text


def rewrite_manual(manual: str, keys: dict[str, Schema]) -> tuple[str, dict[str, str]]:
    """Returns the manual with its tables of keys brought up to date, and each key's meaning."""
    meanings: dict[str, str] = {}

    def rewrite_table(table: re.Match[str]) -> str:
        rows = ["| Key | Takes | Default | Meaning |", "| --- | --- | --- | --- |"]
        for row in table[0].splitlines()[2:]:
            cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]]
            name, meaning = cells[0].strip("`"), cells[-1]
            if name not in keys or name in meanings:
                sys.exit(f"error: docs/config.md has a row for {name}, which is no key or has a row already")
            meanings[name] = meaning
            default = keys[name]["default"].strip('"')
            rows.append(f"| `{name}` | {in_words(keys[name]['schema'])} | `{default}` | {meaning}".rstrip() + " |")
        return "\n".join(rows) + "\n"

    manual = re.sub(r"^\| Key \|.*Meaning \|\n(\|.*\n)+", rewrite_table, manual, flags=re.MULTILINE)
    if missing := [name for name in keys if name not in meanings]:
        sys.exit(f"error: docs/config.md has no row for {', '.join(missing)}")
    return manual, meanings


def make_schema(keys: dict[str, Schema], meanings: dict[str, str]) -> str:
    def section() -> Schema:
        return {"type": ["object", "null"], "additionalProperties": False, "properties": {}}

    root: Schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "vit_train config", **section()}
    root["patternProperties"] = {"^x-": {"description": "Ignored. It can hold a YAML anchor"}}
    for name, key in keys.items():
        *sections, leaf = name.split(".")
        parent = root
        for part in sections:
            parent = parent["properties"].setdefault(part, section())
        description = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", meanings[name]).replace("`", "")
        parent["properties"][leaf] = {"description": description, **key["schema"], "default": from_yaml(key["default"])}
    return json.dumps(root, indent=2, ensure_ascii=False) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/vit_train")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds docs/ and configs/")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    options = parser.parse_args()

    keys = json.loads(subprocess.run([options.binary, "keys"], check=True, stdout=subprocess.PIPE).stdout)
    manual, meanings = rewrite_manual((options.root / "docs/config.md").read_text("utf-8"), keys)
    for name, text in [("docs/config.md", manual), ("configs/schema.json", make_schema(keys, meanings))]:
        path = options.root / name
        if not options.check:
            path.write_text(text, "utf-8")
        elif not path.exists() or path.read_text("utf-8") != text:
            sys.exit(f"error: {name} does not match the code; run scripts/dev/config_reference.py")


if __name__ == "__main__":
    main()
