"""Token files and text, as a language model's runs read them."""

import json
import math
import os
import random
import re
import struct

from harness import Case, read_metrics

MODEL = [
    "model={type: gpt2, hidden_size: 16, num_attention_heads: 2, num_hidden_layers: 2, intermediate_size: 24}",
    "model={max_position_embeddings: 8, hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}",
    "train={batch_size: 4, max_steps: 2}",
    "data.path=data",
]


def draw(count, seed=0):
    return random.Random(seed).choices(range(101), k=count)


def bare(tokens):
    return struct.pack(f"<{len(tokens)}H", *tokens)


def with_header(tokens):
    return struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0") + bare(tokens)


def index_of(lengths, offsets):
    count = len(lengths)
    arrays = struct.pack(f"<{count}i{2 * count + 1}q", *lengths, *offsets, *range(count + 1))
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1) + arrays


class TokenCase(Case):
    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def learn(self, name, *settings, **options):
        return self.vit_train(settings=[*MODEL, *settings, f"output.dir={name}"], **options)

    def losses(self, name):
        return [line["loss"] for line in read_metrics(self.folder / name, "step")]

    def assert_same_losses(self, name, other, steps):
        self.assertEqual(len(self.losses(name)), steps)
        for ours, theirs in zip(self.losses(name), self.losses(other), strict=True):
            self.assertAlmostEqual(ours, theirs, delta=1e-4)


class Training(TokenCase):
    def test_shards_in_any_format_on_any_ranks_give_one_run(self):
        tokens = draw(300)
        self.write("data/train.bin", bare(tokens))
        self.write("data/val.bin", bare([*draw(29), 150]))
        self.assertIn("300 training and 30 validation tokens", self.learn("whole").stdout)
        self.assertEqual(read_metrics(self.folder / "whole", "step")[0]["tokens"], 32)
        score = read_metrics(self.folder / "whole", "eval")[-1]
        self.assertEqual(score["total"], 29)
        self.assertAlmostEqual(math.log(score["perplexity"]), score["loss"], places=5)

        self.write('my "web"/a_train_1.bin', with_header(tokens[:101]))
        self.write('my "web"/a_train_2.bin', bare(tokens[101:]))
        self.write('my "web"/a_train_2.idx', index_of([99, 50, 50], [0, 198, 298]))
        self.write('my "web"/a_val_0.bin', with_header([*draw(29), 150]))
        self.learn("shards", 'data.path=my "web"', ranks=3)
        self.assert_same_losses("shards", "whole", 2)
        self.assertEqual(json.loads((self.folder / "shards/model/config.json").read_text())["vocab_size"], 151)

    def test_joined_names_say_their_splits(self):
        self.write("data/trainset.bin", bare(draw(300)))
        self.write("data/ValData.bin", bare(draw(30)))
        self.write("data/input.txt", "their source")
        self.assertIn("300 training and 30 validation tokens", self.learn("run").stdout)

    def test_what_is_not_the_corpus_is_never_trained_on(self):
        tokens, prose = draw(400), "To be, or not to be. " * 20
        masked = [-100 if i % 7 == 3 else token for i, token in enumerate(tokens)]
        for number, (files, cause) in enumerate(
            [
                ({"emma.txt": prose, "cache.bin": bare(tokens)}, "the tokens of cache.bin or the text of emma.txt"),
                ({"input_ids.npy": bare(tokens), "attention_mask.npy": bare([1] * 400)}, "mask.npy: its name says"),
                ({"part-00000": '{"text": "to be"}\n' * 40}, "records are not read as plain text"),
                ({"a.txt": json.dumps([{"text": prose}], indent=2)}, "records are not read as plain text"),
                ({"a.bin": struct.pack("<400i", *masked)}, "token 3, at byte 12, is 4294967196"),
                ({"a.bin": struct.pack("<400q", *masked)}, "token 3, at byte 24, is -100"),
                ({"a.bin": struct.pack("<400f", *tokens)}, "floating-point numbers"),
                ({"a.bin": struct.pack("<400d", *tokens)}, "floating-point numbers"),
            ]
        ):
            for name, content in files.items():
                self.write(f"{number}/{name}", content)
            with self.subTest(cause):
                self.assertIn(cause, self.learn("run", f"data.path=./{number}", status=2).stderr)

    def test_a_run_resumes_within_an_epoch_on_another_layout(self):
        self.write("data/all.bin", bare(draw(200)))  # 5 steps to an epoch
        self.learn("unbroken", "train.max_steps=8")
        self.learn("resumed", "train.max_steps=3", ranks=2)
        self.learn("resumed", "train.max_steps=8", "parallel.sep_size=3", ranks=3)
        self.assert_same_losses("resumed", "unbroken", 8)
        self.write("data/all.bin", bare(draw(200)[::-1]))
        self.assertIn("holds other data", self.learn("resumed", "train.max_steps=9", status=2).stderr)

    def test_damage_that_one_rank_finds_ends_all_with_status_2(self):
        self.write("data/a.bin", bare([*draw(170), 500, *draw(29)]))
        message = self.learn("run", "model.vocab_size=101", ranks=2, status=2).stderr
        self.assertIn("data/a.bin: token 170, at byte 340, is 500, which is outside the vocabulary", message)
        self.write("data/a.idx", index_of([50, 50, 49, 50], [0, 100, 200, 300]))
        self.assertIn("data/a.idx: sequence 2 has 49 tokens", self.learn("run", ranks=2, status=2).stderr)
        self.write("data/a.bin", bare(draw(190)))
        self.assertIn("data/a.bin is cut short, at byte 380", self.learn("run", status=2).stderr)

    def test_a_token_far_into_a_corpus_is_found_before_the_first_step(self):
        with self.write("data/train.bin", bare(draw(100))).open("ab") as file:
            file.truncate(20_000_000)
            file.write(bare([1, 500]))
        self.write("data/val.bin", bare(draw(9)))
        done = self.learn("run", "model.vocab_size=101", ranks=2, status=2)
        self.assertIn("data/train.bin: token 10000001, at byte 20000002, is 500", done.stderr)
        self.assertFalse((self.folder / "run/metrics.jsonl").exists())

    def test_a_corpus_is_read_once_at_the_start_and_not_again_to_resume(self):
        self.need("strace", "true")
        os.truncate(self.write("data/all.bin", bare(draw(100))), 40 << 20)
        for steps, least, most in [(1, 40, 41), (2, 0, 1)]:
            strace = ["strace", "-f", "-o", "reads", "-P", "data/all.bin", "-e", "trace=read,pread64"]
            self.learn("run", f"train.max_steps={steps}", "data.val_fraction=1e-6", prefix=strace)
            sizes = re.findall(r"= (\d+)$", (self.folder / "reads").read_text(), re.MULTILINE)
            self.assertTrue(least << 20 <= sum(map(int, sizes)) < most << 20, sizes)

    def test_eval_scores_all_of_a_short_text_without_padding_it_to_the_window(self):
        self.write("data/a.txt", "To be, or not to be. " * 20)
        self.learn("run", "model={type: llama, max_position_embeddings: 1000000}", "data.sequence_length=8")
        self.write("new.md", "Or not.")
        scores = []
        for ranks, setting in [(0, "data.sequence_length=6"), (0, "data.sequence_length=1000000"), (3, "seed=1")]:
            done = self.vit_train("eval", "--model=run", "--json", settings=["data.path=new.md", setting], ranks=ranks)
            scores.append(json.loads(done.stdout))
            self.assertEqual(scores[-1]["total"], 6)
            self.assertAlmostEqual(scores[-1]["loss"], scores[0]["loss"], places=5)

    def test_a_corpus_ten_times_as_large_starts_in_the_same_memory(self):
        self.write("data/val.bin", bare(draw(9)))
        resident = []
        for mebibytes in (100, 1000):
            os.truncate(self.write("data/train.bin", bare(draw(100))), mebibytes << 20)
            done = self.learn(mebibytes, "model.vocab_size=101")
            self.assertIn(f"{mebibytes << 19:,} training", done.stdout)
            ranks = json.loads((self.folder / f"{mebibytes}/ranks.json").read_text())["ranks"]
            resident.append(ranks[0]["resident_bytes"])
        self.assertLess(abs(resident[1] - resident[0]), 4 << 20)

    def test_generated_tokens_are_learned(self):
        job = ["data.source=generated", "train={batch_size: 32, max_steps: 150}", "optimizer.lr=0.02"]
        self.assertIn("no file would be read", self.learn("run", *job, ranks=2, status=2).stderr)
        self.vit_train(settings=[*MODEL[:-1], *job, "output.dir=run"])
        self.assertGreater(read_metrics(self.folder / "run", "eval")[-1]["accuracy"], 0.8)

    def test_text_needs_a_model_of_bytes(self):
        self.write("data/a.txt", "To be, or not to be. " * 20)
        self.learn("bytes")
        self.learn("again", "model.init_from=bytes")
        self.write("bytes/model/tokenizer.json", json.dumps({"model": {"vocab": {"To": 0}}}))
        self.assertIn("has a tokenizer of its own", self.learn("other", "model.init_from=bytes", status=2).stderr)
