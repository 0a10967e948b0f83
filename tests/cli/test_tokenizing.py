"""scripts/tokenize_text.py beside transformers, and the tokenizers that runs on its files export."""

import bz2
import contextlib
import gzip
import importlib.util
import io
import json
import lzma
import random
import struct
import subprocess
import sys
import unittest
from array import array
from unittest import mock

from harness import ROOT
from test_tokens import TokenCase, bare, index_of

SCRIPT = ROOT / "scripts/tokenize_text.py"
HAS_PACKAGES = all(map(importlib.util.find_spec, ("transformers", "pyarrow")))
if HAS_PACKAGES:
    sys.path.append(str(SCRIPT.parent))
    import tokenize_text  # first, since it quietens transformers

    # isort: split
    import pyarrow.parquet
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

TEXTS = ["to be", "be", "to ? to"]
TOKENS = [0, 3, 4, 1, 0, 4, 1, 0, 3, 2, 3, 1]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=2)
    return file.getvalue()


@unittest.skipUnless(HAS_PACKAGES, "needs the Python packages transformers and pyarrow")
class ScriptCase(TokenCase):
    def setUp(self):
        super().setUp()
        self.save_tokenizer(0)

    def save_tokenizer(self, unused):
        """Its tokens are <s>, </s>, ?, to and be, after this many others. It puts <s> before a text."""
        words = [*(f"unused{i}" for i in range(unused)), "<s>", "</s>", "?", "to", "be"]
        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", unused)])
        tokenizer.enable_truncation(4)
        self.write("words/tokenizer.json", tokenizer.to_str())
        self.write("words/tokenizer_config.json", json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))

    def tokenize(self, *words, status=0):
        """In this process, since importing transformers takes seconds."""
        said = io.StringIO()
        words = [word if word.startswith(("-", "<", "utf", "body")) else str(self.folder / word) for word in words]
        defaults = ["--tokenizer", str(self.folder / "words"), "--output", str(self.folder / "data/a")]
        arguments = mock.patch("sys.argv", [SCRIPT.name, *defaults, *words])
        with arguments, contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            self.assertEqual(tokenize_text.main(), status, said.getvalue())
        return said.getvalue().replace(f"{self.folder}/", "")

    def tokens(self, name="data/a.bin"):
        return list(array("H", (self.folder / name).read_bytes()))


class Reading(ScriptCase):
    def test_documents_become_megatrons_files(self):
        self.write("a.jsonl", '\ufeff{"text": "to be"}\r\n\r\n{"text": ""}\n{"text": null}\n{"id": 1, "text": "be"}')
        self.write("b.txt.gz", gzip.compress(b"to be or\nto"))
        words = [sys.executable, SCRIPT, "--tokenizer", "words", "--output", "data/a", "a.jsonl", "b.txt.gz"]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.stdout, "data/a.bin has 13 tokens in 3 documents\n", done.stderr)
        self.assertIn("100%", done.stderr)
        self.assertEqual((self.folder / "data/a.bin").read_bytes(), bare([0, 3, 4, 1, 0, 4, 1, 0, 3, 4, 2, 3, 1]))
        self.assertEqual((self.folder / "data/a.idx").read_bytes(), index_of([4, 3, 6], [0, 8, 14]))

    def test_every_layout_and_compression_gives_the_same_tokens(self):
        for name, content, *words in [
            ("a.jsonl", LINES),
            ("a.JSONL.GZ", gzip.compress(LINES[:9]) + gzip.compress(LINES[9:])),
            ("part-00000", LINES),
            ("a.txt.zst", zstd(LINES)),
            ("a.json.bz2", bz2.compress(LINES)),
            ("a.ndjson.xz", lzma.compress(LINES)),
            ("a.jsonl.zst", zstd(LINES[:9]) + zstd(LINES[9:])),
            ("a.jsonl", LINES.replace(b"\n", "\r\ufeff".encode())),
            ("a.jsonl", LINES.replace(b"?", rb"\ud83d")),
            ("a.jsonl", LINES.decode().encode("utf-16"), "--encoding", "utf-16"),
            ("a.jsonl", LINES.replace(b"text", b"body"), "--json-key", "body"),
            ("a.json", "".join(json.dumps(record, indent=2) for record in RECORDS)),
            ("a.json", json.dumps(RECORDS, indent=2)),
            ("a.json", json.dumps(TEXTS)),
            ("a.json", json.dumps({"version": 1, "tags": ["to"], "data": RECORDS})),
            ("a.json", json.dumps({"id": [0, 1, 2], "text": TEXTS})),
            ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
            ("a.json", json.dumps(dict(enumerate(RECORDS)))),
            ("a.snappy.parquet", parquet([*RECORDS, {"id": 3, "text": None}])),
        ]:
            with self.subTest(name=name, content=content):
                self.write(name, content)
                self.tokenize(name, *words)
                self.assertEqual(self.tokens(), TOKENS)

    def test_json_is_read_across_its_blocks_and_a_broken_line_is_named(self):
        pretty = "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS) * 3000
        for content in (pretty, json.dumps(RECORDS * 3000, indent=2)):
            self.write("a.json", content)
            self.tokenize("a.json")
            self.assertTrue(self.tokens() == TOKENS * 3000)
        self.write("a.json", pretty + '{"text": to}\n' + pretty)
        self.assertIn("a.json:36001: this is not JSON", self.tokenize("a.json", status=2))

    def test_refusals_leave_the_earlier_files(self):
        self.write("a.md", "to be")
        self.write("bare/config.json", '{"model_type": "gpt2"}')
        self.tokenize("a.md")
        before = {path: path.read_bytes() for path in (self.folder / "data").iterdir()}
        for name, content, words, message in [
            ("b.jsonl", '{"text": "to"}\n{"text": ', [], "b.jsonl:2: this is not JSON"),
            ("b.jsonl", '{"tags": ["to"]}', [], 'b.jsonl:1: there is no field "text"; choose one of ["tags"]'),
            ("b.jsonl", '{"text": "to"}\n{"text": ["to"]}', [], "b.jsonl:2: the text must be a string"),
            ("b.json", json.dumps({"train": RECORDS, "test": RECORDS}), [], 'there is no field "text"'),
            ("b.json", '["to", 7]', [], "b.json:1: item 2: the text must be a string, and is 7"),
            ("b.jsonl", '["id1", "to"]\n["id2", "be"]', [], "b.jsonl:1: the text must be a string"),
            ("b.parquet", parquet([{"body": "to"}]), [], 'b.parquet: row 1: there is no field "text"'),
            ("b.parquet", parquet(RECORDS)[:-9], [], "b.parquet: "),
            ("b.txt", "to be".encode("utf-16"), [], "so name its --encoding"),
            ("b.txt", "to be".encode("utf-16-le"), [], "so name its --encoding"),
            ("b.txt", "to bé be".encode("cp1252"), [], "so name its --encoding"),
            ("b.txt.gz", gzip.compress(b"to be")[:-9], [], "b.txt.gz: Compressed file ended"),
            ("b.txt.zst", zstd(b"to be")[:-2], [], "b.txt.zst: Truncated"),
            ("b.txt", "", [], "b.txt: there is no text"),
            ("b.csv", "to", [], "b.csv: a table is not read as text"),
            ("b.txt", "to", ["--eos", "<end>"], "the tokenizer has no token <end>"),
            ("b.txt", "to", ["--eos", "<s>"], "data: this has another tokenizer or end token"),
            ("b.txt", "to", ["--output", "data"], "--output is a folder"),
            ("b.txt", "to", ["--tokenizer", "bare"], "bare: there is no tokenizer here"),
        ]:
            self.write(name, content)
            self.assertIn(message, self.tokenize(name, *words, status=2))
        self.save_tokenizer(1)
        self.assertIn("data: this has another tokenizer", self.tokenize("a.md", status=2))
        self.assertEqual({path: path.read_bytes() for path in (self.folder / "data").iterdir()}, before)


class Encoding(ScriptCase):
    def test_start_and_end_tokens_are_not_doubled(self):
        self.write("a.json", json.dumps(["<s>to be", "be</s>", "<s>to ? to</s>"]))
        self.tokenize("a.json")
        self.assertEqual(self.tokens(), TOKENS)

    def test_a_start_token_that_the_tokenizer_s_files_disagree_on_must_be_chosen(self):
        self.write("a.jsonl", LINES)
        settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False}
        self.write("words/tokenizer_config.json", json.dumps(settings))
        self.assertIn("choose with --bos or --no-bos", self.tokenize("a.jsonl", status=2))
        self.tokenize("a.jsonl", "--no-bos")
        self.assertEqual(self.tokens(), [token for token in TOKENS if token != 0])
        self.assertEqual(AutoTokenizer.from_pretrained(self.folder / "data").encode("be"), [4])
        self.assertIs(json.loads((self.folder / "data/tokenizer_config.json").read_text())["add_bos_token"], False)
        self.assertIn("another start token", self.tokenize("a.jsonl", "--bos", status=2))
        self.tokenize("a.jsonl", "--tokenizer", "data", "--bos", "--output", "more/a")
        self.assertEqual(self.tokens("more/a.bin"), TOKENS)

    def test_a_long_document_has_the_tokens_that_transformers_gives_its_whole_text(self):
        draw = random.Random(0)
        runs = [(["to ", "be ", "or\n", "  ", "not. "], 6000), ("语言模型", 9000), ("0123456789", 9000), ("a", 9001)]
        parts = ["".join(draw.choices(letters, k=count)) for letters, count in runs]
        text = "".join(parts) + " " * 9000 + parts[0]
        self.write("a.txt", text)
        digits = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\pL+|\s+(?!\S)|\s+"), "isolated")
        spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        for name, normalizer, pre_tokenizer in [
            ("gpt2", None, pre_tokenizers.ByteLevel()),
            ("llama2", spaces, None),
            ("mistral", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
            ("llama3", normalizers.NFC(), digits),
        ]:
            learned = Tokenizer(models.BPE())
            learned.normalizer, learned.pre_tokenizer = normalizer, pre_tokenizer
            trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["</s>"], show_progress=False)
            learned.train_from_iterator([text[start : start + 20] for start in range(0, len(text), 20)], trainer)
            PreTrainedTokenizerFast(tokenizer_object=learned, eos_token="</s>").save_pretrained(self.folder / name)
            with mock.patch.multiple(tokenize_text, PIECE=2048, BATCH=10_000):
                self.tokenize("a.txt", "--tokenizer", name, "--output", f"{name}_data/a")
            wanted = AutoTokenizer.from_pretrained(self.folder / name)(text).input_ids
            self.assertTrue(self.tokens(f"{name}_data/a.bin") == [*wanted, 0], name)
            (pieces,) = struct.unpack_from("<Q", (self.folder / f"{name}_data/a.idx").read_bytes(), 18)
            self.assertGreater(pieces, 5)


class Exporting(ScriptCase):
    def test_the_tokenizer_of_text_gives_bytes(self):
        text = "".join(map(chr, range(0x800))) + " don 't , 语言 🙂\r\n"
        self.write("data/a.txt", "Text: " + text)
        self.learn("run")
        tokenizer = AutoTokenizer.from_pretrained(self.folder / "run/model")
        self.assertEqual(tokenizer.encode(text), list(text.encode()))
        self.assertEqual(tokenizer.decode(list(text.encode())), text)

    def test_wide_tokens_train_and_their_tokenizer_is_exported(self):
        self.save_tokenizer(65532)
        self.write("a.txt", "to be " * 100)
        self.tokenize("a.txt", "--no-eos")
        self.assertEqual((self.folder / "data/a.bin").read_bytes(), struct.pack("<201i", 65532, *[65535, 65536] * 100))
        self.learn("run")
        self.assertEqual(json.loads((self.folder / "run/model/config.json").read_text())["vocab_size"], 65537)
        self.assertEqual(AutoTokenizer.from_pretrained(self.folder / "run/model").encode("be"), [65532, 65536])
