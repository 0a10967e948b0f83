#!/usr/bin/env python3
"""Turns .txt and .jsonl files into Megatron's .bin and .idx, and puts the tokenizer's files beside them.

A .txt file is one document, and so is each line of a .jsonl file. Either may be compressed as .gz.
It needs Hugging Face's tokenizers: pip install "tokenizers<1"

    tokenize_text.py --tokenizer openai-community/gpt2 --output data/web/train part1.jsonl part2.jsonl
"""

import argparse
import gzip
import itertools
import json
import re
import shutil
import struct
import sys
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
]
PIECE = 1 << 16  # characters that are encoded as one text
BATCH = 64  # pieces that are encoded at once, on all cores
# Where to cut a long document, best first. Tokenizers split at a space between two letters anyway.
CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*[^\W\d_](?= [^\W\d_])", r".*\n(?=\S)", r".+")]


class InputError(Exception):
    """An argument or a file is wrong."""


class Piece(NamedTuple):
    text: str
    starts_document: bool
    ends_document: bool


def cut_document(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yields nothing for an empty document."""
    text, first = "", True
    for block in blocks:
        text += block
        while len(text) > PIECE:
            end = next(match for cut in CUTS if (match := cut.match(text, 0, PIECE))).end()
            yield Piece(text[:end], first, False)
            text, first = text[end:], False
    if text:
        yield Piece(text, first, True)


def read_json_lines(lines: IO[str], path: Path, key: str) -> Iterator[Piece]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
            text = record.get(key) if isinstance(record, dict) else None
            if not isinstance(text, str):
                raise InputError(f'{path}:{number}: this is not an object with a string in "{key}"; see --json-key')
            text.encode()  # JSON can spell half of a surrogate pair, which is no character
        except ValueError as error:
            raise InputError(f"{path}:{number}: this is not one line of JSON text: {error}") from error
        yield from cut_document(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_pieces(path: Path, key: str, encoding: str) -> Iterator[Piece]:
    compressed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path, "rt", encoding=encoding) if compressed else path.open(encoding=encoding) as file:
            if kind_of(path) != ".txt":
                yield from read_json_lines(file, path, key)
                return
            for piece in cut_document(iter(lambda: file.read(PIECE), "")):
                if piece.starts_document and "\0" in piece.text[:4]:
                    raise UnicodeError("it starts with zero bytes, as UTF-16 does")
                yield piece
    except UnicodeError as error:
        raise InputError(f"{path}: this is not {encoding} text, so name its --encoding: {error}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: {error}") from error


def find_tokenizer(name: str) -> Path:
    """The tokenizer.json of a folder or of a model on the Hub, or the file that is named."""
    if Path(name).is_file():
        return Path(name)
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download  # type: ignore[import-not-found, unused-ignore]

        try:
            folder = Path(snapshot_download(name, allow_patterns=[*TOKENIZER_FILES, "config.json"]))
        except Exception as error:  # its errors have no common base
            raise InputError(f"{name}: this is no folder, and the Hub does not give it: {error}") from error
    for path in (folder / "tokenizer.json", folder / "model" / "tokenizer.json"):  # a run's folder has the second
        if path.is_file():
            return path
    raise InputError(f"{name}: there is no tokenizer.json; transformers' `save_pretrained` writes one")


def load_tokenizer(path: Path) -> Any:
    # Imported here, so that --help needs no package.
    from tokenizers import Tokenizer  # type: ignore[import-not-found, import-untyped, unused-ignore]

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more exact
        raise InputError(f"{path}: this is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_setting(path: Path, key: str) -> Any:
    try:
        return json.loads(path.read_bytes()).get(key) if path.is_file() else None
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path}: this is not a JSON object") from error


def find_eos(tokenizer: Any, folder: Path, given: str | None) -> int:
    token = given or read_setting(folder / "tokenizer_config.json", "eos_token")
    token = token or read_setting(folder / "special_tokens_map.json", "eos_token")
    if token:
        found = tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)
    else:
        found = read_setting(folder / "config.json", "eos_token_id")
        found = found[0] if found and isinstance(found, list) else found
    if not isinstance(found, int):
        lack = f"token {token}" if token else "end-of-text token"
        raise InputError(f"{folder}: the tokenizer has no {lack}; name one with --eos, or give --no-eos")
    return found


def encode(pieces: Iterator[Piece], tokenizer: Any, ending: list[int]) -> Iterator[tuple[list[int], bool]]:
    """Yields each piece's tokens, and whether they end a document."""
    probe = tokenizer.encode("a")  # shows what the tokenizer puts before a text, such as Llama's BOS
    opening = probe.ids[: len(list(itertools.takewhile(bool, probe.special_tokens_mask)))]
    while batch := list(itertools.islice(pieces, BATCH)):
        encodings = tokenizer.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        for (_, starts, ends), encoding in zip(batch, encodings, strict=True):
            yield [*(opening if starts else []), *encoding.ids, *(ending if ends else [])], ends


def write_megatron(sequences: Iterable[tuple[list[int], bool]], wide: bool, data: Path, index: Path) -> tuple[int, int]:
    """Returns the numbers of documents and of tokens. The index's three arrays wait in files, so memory stays flat."""
    count = documents = tokens = 0
    with ExitStack() as stack:
        out = stack.enter_context(data.open("wb"))
        lengths, offsets, boundaries = (stack.enter_context(tempfile.TemporaryFile(dir=data.parent)) for _ in range(3))
        boundaries.write(struct.pack("<q", 0))
        for ids, ends_document in sequences:
            lengths.write(struct.pack("<i", len(ids)))
            offsets.write(struct.pack("<q", tokens * (4 if wide else 2)))
            out.write(array("i" if wide else "H", ids))
            count, tokens = count + 1, tokens + len(ids)
            if ends_document:
                boundaries.write(struct.pack("<q", count))
                documents += 1
        out = stack.enter_context(index.open("wb"))
        out.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4 if wide else 8, count, documents + 1))
        for part in (lengths, offsets, boundaries):
            part.seek(0)
            shutil.copyfileobj(part, out)
    return documents, tokens


def run(args: argparse.Namespace) -> str:
    for path in args.inputs:
        if kind_of(path) not in (".txt", ".jsonl", ".ndjson", ".json"):
            raise InputError(f"{path}: an input's name ends in .txt or .jsonl, which .gz may follow")
        path.stat()  # a misspelt last name should not cost hours
    if args.output.endswith("/") or Path(args.output).is_dir():
        raise InputError(f"--output is a folder; add the files' name, as in {Path(args.output) / 'train'}")
    prefix = Path(args.output.removesuffix(".bin"))
    source = find_tokenizer(args.tokenizer)
    tokenizer = load_tokenizer(source)
    files = {name: source if name == "tokenizer.json" else source.parent / name for name in TOKENIZER_FILES}
    contents = {name: path.read_bytes() for name, path in files.items() if path.is_file()}
    earlier = prefix.parent / "tokenizer.json"
    if earlier.exists() and earlier.read_bytes() != contents["tokenizer.json"]:
        raise InputError(f"{earlier}: this is another tokenizer, and a folder's files share one; use another folder")

    ending = [] if args.no_eos else [find_eos(tokenizer, source.parent, args.eos)]
    wide = max([*tokenizer.get_vocab().values(), *ending]) >= 1 << 16
    pieces = (piece for path in args.inputs for piece in read_pieces(path, args.json_key, args.encoding))
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.parent, prefix=".partial-") as partial:
        data, index = (Path(partial, prefix.name + suffix) for suffix in (".bin", ".idx"))
        documents, tokens = write_megatron(encode(pieces, tokenizer, ending), wide, data, index)
        if tokens == 0:
            raise InputError(f"{args.inputs[0]}: there is no text")
        for name, content in contents.items():
            Path(partial, name).write_bytes(content)
        for name in (*contents, index.name, data.name):  # the data last, since it would pass as bare tokens
            Path(partial, name).replace(prefix.parent / name)
    return f"{prefix}.bin has {tokens:,} tokens in {documents:,} document{'s' if documents > 1 else ''}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", required=True, help="a model's folder, a tokenizer.json or a name on the Hub")
    parser.add_argument("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    parser.add_argument("--json-key", default="text", help="the field of a .jsonl line (default: %(default)s)")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the inputs (default: UTF-8)")
    eos = parser.add_mutually_exclusive_group()
    eos.add_argument("--eos", metavar="TOKEN", help="follows each document (default: the tokenizer's end-of-text)")
    eos.add_argument("--no-eos", action="store_true", help="put nothing after a document")
    try:
        print(run(parser.parse_args()))
    except ImportError as error:
        print(f'error: {error}; run: pip install "tokenizers<1"', file=sys.stderr)
        return 2
    except (InputError, OSError, LookupError) as error:  # the last is for an unknown encoding
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
