#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = ["transformers[sentencepiece]>=5,<6", "jinja2>=3.1.6", "pyarrow", "tqdm"]
# ///
"""Turns text or conversations into the trainer's token files, and saves the tokenizer beside them.

Each record of a JSON or Parquet file is a document, and any other file is one document. A record is a conversation if
it has `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`. It then goes through the
tokenizer's chat template, and only the assistant's tokens are targets. Files may be compressed as .gz, .bz2, .xz or
.zst. `uv run` and `pipx run` install the packages that this script needs:

    uv run tokenize_text.py --tokenizer openai-community/gpt2 --output data/web/train part1.jsonl part2.parquet
    uv run tokenize_text.py --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --output data/chat/train chats.jsonl
"""

import argparse
import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import re
import shutil
import struct
import sys
import tempfile
import zlib
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import conversations
from conversations import HALF_A_CHARACTER, Conversation, InputError, counted, form_of

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it says that PyTorch is missing
try:
    import pyarrow
    import pyarrow.parquet
    import transformers
    from tqdm import tqdm
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
except ImportError as error:
    print(f"error: {error}. Start this script with `uv run` or `pipx run`, or else first run:", file=sys.stderr)
    print('  pip install "transformers[sentencepiece]>=5,<6" jinja2 pyarrow', file=sys.stderr)
    sys.exit(2)

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pyarrow.input_stream(file, compression="zstd"),
    ".zstd": lambda file: pyarrow.input_stream(file, compression="zstd"),
}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines", ".jl"}
JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"|[\s\ufeff]*\[\s*"')
BETWEEN_VALUES = re.compile("[ \t\n\ufeff]*")  # `cat` leaves each file's byte-order mark in

# Lengths, in characters.
PIECE = 1 << 16  # of a long document, which is encoded in pieces so that it takes all cores and little memory
CONTEXT = 960  # that a piece is encoded after. Many numbers divide it, since tokenizers cut runs of digits into groups
BATCH = 4 * PIECE * (os.cpu_count() or 1)
LIKELY_CUT = re.compile(r".*[^\W\d_](?= [^\W\d_])|.*\n(?=\S)|.+", re.DOTALL)


# ---- Files to records, and records to documents

Record = tuple[str, object]  # where it is, for messages, and its value
Document = Iterable[str]  # its text, in blocks


def read_json_values(file: IO[str], path: Path) -> Iterator[Record]:
    """The values that follow each other in a file, however they are spread over its lines."""
    decoder, text, line = json.JSONDecoder(), "", 1
    while True:
        block = file.read(max(PIECE, len(text))) + file.readline()
        text, start, end = text + block, 0, 0
        while (end := BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, end), end
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if block and error.pos == len(text):
                    break  # it goes on in the next block
                last = line + text.count("\n", start, error.pos)
                lines = f"{line}" if last == line else f"{line}-{last}"
                raise InputError(f"{path}:{lines}: this is not JSON: {error.msg} (column {error.colno})") from error
            yield f"{path}:{line}", value
        if not block:
            return
        text, line = text[end:], line + text.count("\n", start, end)


def unwrap(value: object, key: str | None) -> object:
    """The list of records in a file's only object, as pandas and web APIs write one. Anything else stays as it is."""
    if not isinstance(value, dict) or (key is None and form_of(value)):
        return value
    key = key or "text"
    if key in value:  # {"text": ["a", "b"]} or {"text": {"0": "a", "1": "b"}}
        column = value[key]
        is_indexed = isinstance(column, dict) and all(map(str.isdigit, column))
        return list(column.values()) if is_indexed else column if isinstance(column, list) else value
    if all(map(str.isdigit, value)):  # {"0": {"text": "a"}}
        return list(value.values())
    lists = [one for one in value.values() if one and isinstance(one, list) and isinstance(one[0], dict)]
    return lists[0] if len(lists) == 1 else value  # {"data": [{"text": "a"}]}


def read_json(file: IO[str], path: Path, key: str | None) -> Iterator[Record]:
    values = read_json_values(file, path)
    first = list(itertools.islice(values, 2))
    if len(first) == 1:
        first = [(first[0][0], unwrap(first[0][1], key))]
    for place, value in itertools.chain(first, values):
        # Among other values, a list such as ["id", "text"] is a row, whose cells are not all documents.
        if isinstance(value, list) and (len(first) == 1 or all(isinstance(item, dict) for item in value)):
            yield from ((f"{place}: item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield place, value


def without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(field) for name, field in value.items() if field is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_parquet(file: IO[bytes], path: Path, key: str | None) -> Iterator[Record]:
    table = pyarrow.parquet.ParquetFile(file)
    names, wanted = table.schema_arrow.names, [key or "text"]
    if key is None and form_of(dict.fromkeys(names, True)):
        wanted += itertools.chain(*conversations.FORMS, conversations.OPTIONAL_FIELDS)
    batches = table.iter_batches(256, columns=[name for name in names if name in wanted] or None)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"{path}: row {number}", {name: without_nulls(field) for name, field in row.items()}


def document_of(place: str, record: object, key: str) -> Document:
    if isinstance(record, dict) and key not in record:
        fields, forms = json.dumps(list(record)[:10]), ", ".join(" with ".join(form) for form in conversations.FORMS)
        raise InputError(
            f'{place}: there is no field "{key}"; choose one of {fields} with --json-key. '
            f"A conversation needs one of these, and not as null: {forms}"
        )
    text = record[key] if isinstance(record, dict) else record
    if text is not None and not isinstance(text, str):
        raise InputError(f"{place}: the text must be a string, and is {text!r:.40}")
    text = HALF_A_CHARACTER.sub("\ufffd", text or "")
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def read_plain_text(file: IO[str]) -> Document:
    block = file.read(PIECE)
    if "\0" in block[:1024]:
        raise UnicodeError("it has zero bytes, as UTF-16 and binary files do")
    return itertools.chain([block], iter(lambda: file.read(PIECE), ""))


def open_text(stored: IO[bytes], path: Path, encoding: str) -> IO[str]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return io.TextIOWrapper(decompress(stored) if decompress else stored, encoding)


def starts_as_json(path: Path, encoding: str) -> bool:
    with path.open("rb") as stored:
        return bool(JSON_START.match(open_text(stored, path, encoding).read(256)))


def read_documents(
    stored: IO[bytes], path: Path, args: argparse.Namespace
) -> Iterator[tuple[str, Document | Conversation]]:
    """Yields each with its place."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if ".parquet" in suffixes:
        records = read_parquet(stored, path, args.json_key)
    else:
        file = open_text(stored, path, args.encoding)
        if not suffixes & JSON_SUFFIXES and not starts_as_json(path, args.encoding):
            yield str(path), read_plain_text(file)
            return
        records = read_json(file, path, args.json_key)
    for place, record in records:
        if args.json_key is None and isinstance(record, dict) and form_of(record):
            yield place, conversations.conversation_of(place, record)
        else:
            yield place, document_of(place, record, args.json_key or "text")


# ---- Documents to tokens


class Piece(NamedTuple):
    context: str  # the text just before it, which is empty at a document's start
    text: str
    ends_document: bool


class Encoded(NamedTuple):
    piece: Piece
    context_ids: list[int]
    ids: list[int]  # of the context and the text together

    def follows(self, before: "Encoded") -> bool:
        """Whether no token spans the cut between the two, and both arrive at the cut with the same tokens."""
        tail = self.context_ids[len(self.context_ids) // 2 :]
        return self.ids[: len(self.context_ids)] == self.context_ids and before.ids[-len(tail) :] == tail


def cut_into_pieces(document: Document) -> Iterator[Piece]:
    """Yields nothing for an empty document."""
    context = text = ""
    for block in document:
        text += block
        while len(text) > 2 * PIECE:
            end = LIKELY_CUT.match(text, PIECE // 2, PIECE).end()  # type: ignore[union-attr]
            yield Piece(context, text[:end], False)
            context, text = text[end - CONTEXT : end], text[end:]
    if text:
        yield Piece(context, text, True)


def read_inputs(args: argparse.Namespace) -> Generator[Piece | Conversation, None, None]:
    """Yields pieces of text or conversations, and never both."""
    sizes = [path.stat().st_size for path in args.inputs]
    first_places: dict[type, str] = {}
    with tqdm(total=sum(sizes), unit="B", unit_scale=True, mininterval=0.2 if sys.stderr.isatty() else 30) as progress:
        for path, size in zip(args.inputs, sizes, strict=True):
            done = progress.n
            try:
                with path.open("rb") as stored:
                    for place, document in read_documents(stored, path, args):
                        for item in [document] if isinstance(document, Conversation) else cut_into_pieces(document):
                            first_places.setdefault(type(item), place)
                            if len(first_places) > 1:
                                raise InputError(
                                    f"{first_places[Piece]} is plain text and {first_places[Conversation]} is a "
                                    "conversation, but an output holds only one of the two kinds"
                                )
                            progress.update(done + stored.tell() - progress.n)
                            yield item
            except UnicodeError as error:
                raise InputError(f"{path}: this is not {args.encoding} text, so name its --encoding: {error}") from None
            except (OSError, EOFError, RecursionError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
                raise InputError(f"{path}: {error}") from error
            progress.update(done + size - progress.n)


def encode(pieces: list[Piece], backend: Any) -> list[Encoded]:
    """On all cores."""
    texts = [piece.context for piece in pieces if piece.context] + [piece.context + piece.text for piece in pieces]
    ids = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    contexts = iter(ids)
    return [
        Encoded(piece, next(contexts) if piece.context else [], own)
        for piece, own in zip(pieces, ids[len(ids) - len(pieces) :], strict=True)
    ]


def encode_all(pieces: Iterator[Piece], backend: Any) -> Iterator[Encoded]:
    """Reads the next batch, and hands on the last one, while this one is encoded."""
    with ThreadPoolExecutor(1) as thread:
        last, batch, length = thread.submit(encode, [], backend), [], 0
        for piece in pieces:
            batch.append(piece)
            length += len(piece.text)
            if length >= BATCH:
                done, last, batch, length = last, thread.submit(encode, batch, backend), [], 0
                yield from done.result()
        yield from last.result()
        yield from encode(batch, backend)


def mend_cuts(all_encoded: Iterator[Encoded], backend: Any) -> Iterator[Encoded]:
    """Joins the pieces whose cut has changed a token, so that a document has the tokens of its whole text."""
    held = None
    for encoded in all_encoded:
        if held and encoded.piece.context and not encoded.follows(held):
            joined = Piece(held.piece.context, held.piece.text + encoded.piece.text, encoded.piece.ends_document)
            (encoded,) = encode([joined], backend)
        elif held:
            yield held
        held = encoded
    if held:
        yield held


def tokenize(pieces: Iterator[Piece], tokenizer: Any, ending: list[int]) -> Iterator[tuple[list[int], bool]]:
    """Yields each piece's tokens, and whether they end a document. Start and end tokens are never doubled."""
    opening = conversations.opening_of(tokenizer)
    backend = tokenizer.backend_tokenizer
    for piece, context_ids, ids in mend_cuts(encode_all(pieces, backend), backend):
        ids = ids[len(context_ids) :]
        if not piece.context and ids[: len(opening)] != opening:
            ids = opening + ids
        if piece.ends_document and ids[-1:] != ending:
            ids += ending
        yield ids, piece.ends_document


# ---- The tokenizer


def load_tokenizer(name: str) -> Any:
    path = Path(name)
    if path.name == "tokenizer.json" and path.is_file():
        path = path.parent
    if (path / "model/config.json").is_file():  # a run's folder
        path /= "model"
    try:
        if path.is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                path if path.is_dir() else name, trust_remote_code=False
            )
    except Exception as error:  # its errors have no common base
        raise InputError(f"{name}: transformers cannot load this as a tokenizer: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # as it makes one up for a model that has none
        raise InputError(f"{name}: there is no tokenizer here, such as a tokenizer.json")
    if not tokenizer.is_fast:
        raise InputError(f"{name}: a {type(tokenizer).__name__} cannot be saved as a tokenizer.json")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def choose_opening(tokenizer: Any, args: argparse.Namespace) -> None:
    """transformers 4 obeys `add_bos_token` in tokenizer_config.json, and version 5 only what tokenizer.json says."""
    has_opening = bool(conversations.opening_of(tokenizer))
    if args.bos is None:
        stated = get_tokenizer_config(tokenizer.name_or_path).get("add_bos_token") if tokenizer.bos_token else None
        if stated not in (None, has_opening):
            raise InputError(
                f"{args.tokenizer}: add_bos_token is {json.dumps(stated)}, but tokenizer.json says otherwise, so "
                "transformers 4 and 5 start a text differently; choose with --bos or --no-bos"
            )
    elif args.bos != has_opening:
        if args.bos and not tokenizer.bos_token:
            raise InputError(f"{args.tokenizer}: the tokenizer has no start token; leave out --bos")
        tokenizer.add_bos_token = args.bos


def choose_ending(tokenizer: Any, args: argparse.Namespace) -> list[int]:
    """It becomes the tokenizer's end-of-text token, so that a model that learns from this data stops there."""
    if args.no_eos:
        return []
    token = args.eos or tokenizer.eos_token
    if token not in tokenizer.get_vocab():
        lack = f"token {token}" if token else "end-of-text token"
        raise InputError(f"{args.tokenizer}: the tokenizer has no {lack}; name one with --eos, or give --no-eos")
    tokenizer.eos_token = token
    return [tokenizer.eos_token_id]


def choose_conversation_ending(tokenizer: Any, first: Conversation, args: argparse.Namespace) -> None:
    if args.no_eos:
        raise InputError(f"{first.place}: this is a conversation, whose answers need an end token; leave out --no-eos")
    if args.eos or first.is_raw:
        choose_ending(tokenizer, args)
        return
    try:
        conversations.adopt_turn_end(tokenizer)
    except InputError as error:
        raise InputError(f"{first.place}: {error}") from None


def is_saved_in(folder: Path, tokenizer: Any, with_template: bool) -> bool:
    if not (folder / "tokenizer.json").exists():
        return False
    earlier = load_tokenizer(str(folder))
    if earlier.get_vocab() != tokenizer.get_vocab() or earlier.eos_token not in (None, tokenizer.eos_token):
        raise InputError(
            f"{folder}: this has another tokenizer or end token, and its files share one; use a new folder"
        )
    if conversations.opening_of(earlier) != conversations.opening_of(tokenizer):
        raise InputError(f"{folder}: this has another start token, and its files share one; use a new folder")
    if with_template and tokenizer.chat_template and earlier.chat_template != tokenizer.chat_template:
        if earlier.chat_template:
            raise InputError(f"{folder}: this has another chat template, and its files share one; use a new folder")
        return False
    return earlier.eos_token is not None


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """With what transformers 5 has renamed or leaves out as before, so that version 4 loads it alike."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    text = file.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"')
    settings = json.loads(text.replace(b'"extra_special_tokens": [', b'"additional_special_tokens": ['))
    if tokenizer.bos_token:
        settings["add_bos_token"] = bool(conversations.opening_of(tokenizer))
    file.write_text(json.dumps(settings, indent=2) + "\n")


# ---- The output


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


def write_output(items: Iterator[Piece | Conversation], tokenizer: Any, prefix: Path, args: argparse.Namespace) -> str:
    """Returns what the output holds. A failure leaves the earlier files as they were."""
    first = next(items, None)
    if first is None:
        raise InputError(f"{args.inputs[0]}: there is no text")
    items, is_chat = itertools.chain([first], items), isinstance(first, Conversation)
    if isinstance(first, Conversation):
        choose_conversation_ending(tokenizer, first, args)
    else:
        ending = choose_ending(tokenizer, args)
    is_saved = is_saved_in(prefix.parent, tokenizer, with_template=is_chat)

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.parent, prefix=".partial-") as partial:
        data, index = (Path(partial, prefix.name + suffix) for suffix in (".bin", ".idx"))
        if is_chat:
            contents = conversations.write_and_report(cast(Iterator[Conversation], items), tokenizer, data)
        else:
            wide = max(tokenizer.get_vocab().values()) >= 1 << 16
            sequences = tokenize(cast(Iterator[Piece], items), tokenizer, ending)
            documents, tokens = write_megatron(sequences, wide, data, index)
            if tokens == 0:
                raise InputError(f"{args.inputs[0]}: there is no text")
            contents = f"{counted(tokens, 'token')} in {counted(documents, 'document')}"
        if not is_saved:
            save_tokenizer(tokenizer, prefix.parent)
        for file in [data] if is_chat else [index, data]:  # Megatron's data last, since it would pass as bare tokens
            file.replace(prefix.parent / file.name)
        if is_chat:
            (prefix.parent / index.name).unlink(missing_ok=True)
    return contents


def run(args: argparse.Namespace) -> str:
    for path in args.inputs:  # a misspelt last name should not cost hours
        if not path.is_file():
            raise InputError(f"{path}: {'this is not a file' if path.exists() else 'there is no such file'}")
        if {suffix.lower() for suffix in path.suffixes} & {".csv", ".tsv"}:
            raise InputError(f"{path}: a table is not read as text; save it as .jsonl or .parquet")
    if args.output.endswith("/") or Path(args.output).is_dir():
        raise InputError(f"--output is a folder; add the files' name, as in {Path(args.output) / 'train'}")
    prefix = Path(args.output.removesuffix(".bin"))
    tokenizer = load_tokenizer(args.tokenizer)
    choose_opening(tokenizer, args)
    with closing(read_inputs(args)) as items:  # which ends the progress bar before an error is printed
        return f"{prefix}.bin has {write_output(items, tokenizer, prefix, args)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", required=True, help="a model's folder, a tokenizer.json or a name on the Hub")
    parser.add_argument("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin, and PREFIX.idx for text")
    parser.add_argument("--json-key", help="read this field as plain text (default: a conversation, or else text)")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the inputs (default: UTF-8)")
    parser.add_argument(
        "--bos", action=argparse.BooleanOptionalAction, help="put a start token first (default: as the tokenizer does)"
    )
    eos = parser.add_mutually_exclusive_group()
    eos.add_argument("--eos", metavar="TOKEN", help="ends each document or answer (default: the tokenizer's own)")
    eos.add_argument("--no-eos", action="store_true", help="put nothing after a document")
    try:
        print(run(parser.parse_args()))
    except (InputError, OSError, LookupError) as error:  # the last is for an unknown encoding
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
