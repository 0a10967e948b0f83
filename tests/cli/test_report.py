"""`vit_train report`, on real runs and on folders that are written here."""

import json
import math
import os
import re
from html.parser import HTMLParser

from harness import Case, read_metrics, read_tree, write_small_cifar

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;{0}<!--é"
TAGS = """html meta title style body h1 h2 bdi div table tr th td label input span i section figure figcaption p details
summary fieldset legend svg g path polygon polyline circle rect text code"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.source = path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def row(self, first, cells):
        return self.texts[self.texts.index(first) + 1 :][:cells]

    def lines(self):
        points = (attributes["points"] for tag, attributes in self.elements if tag == "polyline")
        return [[tuple(map(float, pair.split(","))) for pair in line.split()] for line in points]


def step_line(step, loss=1.0):
    line = {"event": "step", "step": step, "loss": loss, "grad_norm": 1, "lr": 0.1, "images": 100, "seconds": 0.5}
    return json.dumps(line) + "\n"


class Report(Case):
    def report(self, *words, **options):
        self.done = self.vit_train("report", *words, **options)
        page = Page(self.folder / "report.html")
        self.assertLessEqual({tag for tag, _ in page.elements}, set(TAGS.split()))
        self.assertEqual([name for _, names in page.elements for name in names if re.match("on|src|href", name)], [])
        self.assertNotRegex(page.source, r"\b(nan|inf)\b|url\(|@import")
        return page

    def write_run(self, name, metrics="", **files):
        folder = self.folder / name
        folder.mkdir(parents=True)
        (folder / "metrics.jsonl").write_text(metrics)
        for stem, content in files.items():
            (folder / f"{stem}.json").write_text(json.dumps(content))
        return folder

    def test_two_runs_are_compared(self):
        self.train("runs/one")
        layout = "parallel={tp_mode: 2d, tp_size: 2, pp_size: 2, num_microbatches: 3}"
        self.train("runs/four", layout, "optimizer.lr=0.002", ranks=4)
        before = read_tree(self.folder / "runs")
        page = self.report("runs", "runs/one/", ranks=2)
        self.assertEqual(self.done.stdout + self.done.stderr, "the report of 2 runs is in report.html\n")
        self.assertEqual(read_tree(self.folder / "runs"), before)

        run = self.folder / "runs/four"
        step, score = read_metrics(run, "step")[-1], read_metrics(run, "eval")[-1]
        row = page.row("4 ranks = pp 2 × col 2, 2d", 8)  # noqa: RUF001
        self.assertEqual([row[1], row[4], row[5]], ["2", f"{step['loss']:.4f}", f"{100 * score['accuracy']:.2f}%"])
        differing = page.texts[page.texts.index("What differs between the configs") : page.texts.index("All keys")]
        keys = [f"parallel.{key}" for key in ("tp_mode", "tp_size", "pp_size", "num_microbatches")] + ["optimizer.lr"]
        self.assertEqual([text for text in differing if re.fullmatch(r"[a-z]+\.[a-z_]+", text)], keys)
        self.assertEqual(page.row("optimizer.lr", 2), ["0.002", "0.001"])
        self.assertIn("1f1b with 3 microbatches: 25.0% idle", page.source)
        self.assertEqual(len(re.findall(r"rank \d, activations", page.source)), 5)

        ranks = json.loads((run / "ranks.json").read_text())["ranks"]
        self.assertEqual(max(sum(rank["group_bytes"].values()) for rank in ranks), step["comm_bytes"])
        self.assertNotEqual(ranks[0]["parameter_bytes"], ranks[3]["parameter_bytes"])
        self.assertGreater(min(rank["resident_bytes"] for rank in ranks), 2**20)

    def test_a_language_model_has_tokens_and_perplexity(self):
        model = "model={type: gpt2, hidden_size: 16, num_attention_heads: 2, num_hidden_layers: 1}"
        data = "data={source: generated, sequence_length: 8}"
        self.vit_train(settings=[model, data, "train.max_steps=2", "output.dir=runs/text"])
        score = read_metrics(self.folder / "runs/text", "eval")[-1]
        page = self.report("runs")
        self.assertEqual(self.done.stderr, "")
        self.assertEqual(page.row("1 rank", 10)[9].strip(), f"{score['perplexity']:.2f}")
        self.assertLessEqual({"tokens/s", "tokens", "Tokens a second", "Test perplexity"}, set(page.texts))
        self.assertNotRegex(page.source, r"images/s|Images a|confusion\.json")

        self.write_run("runs/images", step_line(1))
        diverged = json.dumps(score | {"loss": 800, "perplexity": None}) + "\n"
        self.write_run("runs/diverged", step_line(1).replace("images", "tokens") + diverged)
        page = self.report("runs")
        self.assertEqual(self.done.stderr, "")
        self.assertIn("images or tokens/s", page.texts)
        self.assertEqual(page.row("1 so far", 2)[1], "200")

    def test_users_text_stays_text(self):
        path = MARKUP.replace("{0}", "/")
        (self.folder / path).parent.mkdir()
        write_small_cifar(self.folder / path)
        self.train("run", "data.source=files", f"data.path={path}", "train.batch_size=4")
        run = (self.folder / "run").rename(self.folder / MARKUP)
        confusion = {"step": 2, "labels": ["</style><script>", MARKUP + "!"], "cells": [[0, 0, 3], [1, 0, 2]]}
        (run / "confusion.json").write_text(json.dumps(confusion))
        with (run / "config.yaml").open("a") as config:
            config.write("<b>: <u>\n")
        self.write_run(os.fsdecode(b"caf\xe9"), step_line(1))
        page = self.report(".")
        for text in (MARKUP, MARKUP + "!", "</style><script>", "<b>", "<u>", "caf\\xe9"):
            self.assertIn(text, page.texts)
        self.assertIn("./" + MARKUP, [attributes.get("title") for _, attributes in page.elements])

    def test_a_run_in_progress_and_damaged_files(self):
        self.start("live")
        self.write_run("empty")
        self.write_run("torn", step_line(1) + step_line(2) + step_line(3)[:-2])
        page = self.report("live", "empty", "torn")
        self.assertEqual(self.done.stderr, "")
        self.assertIn("0 so far", page.texts)
        self.assertIn("2 so far", page.texts)

        lines = step_line(1) + "\0\0\n[]\n" + step_line(2, None) + step_line(3, 1e300) + step_line(4)
        cells = {"step": 1, "labels": ["a"], "cells": [[0, 1, 1]]}
        (self.write_run("damaged", lines, ranks={"ranks": 1}, confusion=cells) / "config.yaml").write_text("[")
        page = self.report("damaged")
        self.assertIn("damaged/metrics.jsonl:2: 4 lines left out as damaged", page.texts)
        named = re.findall(r"^warning: damaged/(\w+)", self.done.stderr, re.MULTILINE)
        self.assertEqual(named, ["metrics", "config", "ranks", "confusion"])
        self.assertEqual(len(page.lines()[0]), 2)

    def test_the_page_stays_small_for_many_steps_ranks_and_classes(self):
        self.train("seed")
        ranks = json.loads((self.folder / "seed/ranks.json").read_text())
        ranks["mesh"] = [{"axis": axis, "size": 8} for axis in ("pp", "dp", "row", "col")]
        ranks["last_step"] = 100_000
        ranks["pipeline"] |= {"stages": 8, "microbatches": 256}
        ranks["ranks"] = [ranks["ranks"][0] | {"host": i // 8, "buffer_bytes": (i == 3001) << 30} for i in range(4096)]
        cells = [[i, i, 40] for i in range(1000)] + [[i, (i + 1) % 1000, 1 + 9 * (i == 617)] for i in range(1000)]
        confusion = {"step": 1, "labels": [f"label {i}" for i in range(1000)], "cells": cells}
        lines = "".join(step_line(i, 3 - i / 50_000 + math.sin(i) / 10) for i in range(1, 100_001))
        self.write_run("large", lines, ranks=ranks, confusion=confusion)
        page = self.report("large")
        self.assertLess(len(page.source), 500_000)
        self.assertEqual(page.row("100,000 of 100,000", 2), ["13:53:20", "200"])
        across, down = zip(*page.lines()[0], strict=True)
        self.assertEqual((sorted(across), sorted(down)), (list(across), list(down)))  # the noise is averaged out
        self.assertGreater(len(across), 127)
        self.assertIn("rank 3001, buffers: 1.0 GiB", page.source)
        self.assertEqual(page.row("label 617", 2), ["50", "80.0%"])
        self.assertEqual(page.row("taken for", 4), ["images", "label 617", "label 618", "10"])

    def test_refusals_write_nothing(self):
        run = self.write_run("run", step_line(1))
        self.write_run("other", '{"loss": 1}\n')
        (self.folder / "bare").mkdir()
        before = read_tree(self.folder)
        for words, message in [
            ([], "RUN_DIR is required"),
            (["run", "bare"], "bare: this is not a run's folder: it has no metrics.jsonl"),
            (["missing"], "missing: this is not a run's folder: No such file"),
            (["run/metrics.jsonl"], "Not a directory"),
            (["other"], "other/metrics.jsonl: no line of this file is a run's"),
            (["run", "-o", run / "metrics.jsonl"], "this file is not a report"),
            (["run", "-o", "bare"], "bare: this is not a file"),
            (["run", "-o", "missing/page.html"], "--output is missing/page.html, which cannot be written"),
        ]:
            self.assertIn(message, self.vit_train("report", *words, status=2).stderr)
        self.assertEqual(read_tree(self.folder), before)
