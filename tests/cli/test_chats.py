"""Conversations, LoRA and what a model writes, from the command line."""

import html
import json
import random
import shutil
import struct

from harness import ROOT, Case, read_metrics

FIXTURES = ROOT / "tests/models/fixtures"
TARGET = 1 << 31


def draw_chats(count, seed, longest=12):
    """Each is a list of tokens, in which the targets are marked."""
    draw = random.Random(seed)
    lengths = [draw.randint(3, longest) for _ in range(count)]
    return [[draw.randrange(23) | TARGET * (i >= length // 2) for i in range(length)] for length in lengths]


def count_targets(chats):
    return sum(token >= TARGET for chat in chats for token in chat)


def write_chats(path, chats):
    tokens = [token for chat in chats for token in chat]
    table = [count for chat in chats for count in (len(chat), count_targets([chat]))]
    path.parent.mkdir(exist_ok=True)
    words = struct.pack(f"<3Q{len(tokens) + len(table)}I", 1, len(chats), len(tokens), *tokens, *table)
    path.write_bytes(b"VITCHATS" + words)


def read_tensors(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header.pop("__metadata__", None)
    return {name: data[8 + length :][slice(*entry["data_offsets"])] for name, entry in header.items()}


class ChatCase(Case):
    def setUp(self):
        super().setUp()
        self.chats, self.held_out = draw_chats(30, 1), draw_chats(9, 2)
        write_chats(self.folder / "data/train.bin", self.chats)
        write_chats(self.folder / "data/val.bin", self.held_out)

    def tune(self, name, *settings, base="llama", **options):
        common = [f"model.init_from={FIXTURES / base}", "data={path: data, sequence_length: 13}", f"output.dir={name}"]
        common += ["train={batch_size: 4, steps: 4}", "optimizer={name: sgd, lr: 0.1}"]
        return self.vit_train(*options.pop("words", ()), settings=[*common, *settings], **options)

    def score(self, model, *settings):
        done = self.vit_train("eval", "--model", model, "--json", settings=settings)
        return json.loads(done.stdout)

    def last(self, name, event="eval"):
        return read_metrics(self.folder / name, event)[-1]


class Conversations(ChatCase):
    def test_packing_changes_no_conversation_s_loss(self):
        for base in ("gpt2", "mistral"):
            total = 0
            for chat in self.held_out:
                write_chats(self.folder / "one/val.bin", [chat])
                alone = self.score(FIXTURES / base, "data.path=one")
                total += alone["loss"] * alone["total"]
            packed = self.score(FIXTURES / base, "data.path=data")
            self.assertEqual(packed["total"], count_targets(self.held_out))
            self.assertAlmostEqual(packed["loss"], total / packed["total"], delta=1e-5)

    def test_the_targets_are_the_marked_tokens(self):
        """Of plain text, the loss of the whole less that of its start."""
        chat = max(self.held_out, key=len)
        write_chats(self.folder / "one/val.bin", [chat])
        sums = []
        for count in (len(chat), len(chat) // 2):
            (self.folder / "plain.bin").write_bytes(struct.pack(f"<{count}H", *(t % TARGET for t in chat[:count])))
            sums.append(self.score(FIXTURES / "llama", "data={path: plain.bin, token_bits: 16}")["loss"] * (count - 1))
        answer = self.score(FIXTURES / "llama", "data.path=one")
        self.assertAlmostEqual(answer["loss"] * answer["total"], sums[0] - sums[1], delta=1e-4)

    def test_an_epoch_has_each_target_once_on_any_layout(self):
        self.tune("one", "train={steps: null, epochs: 1}")
        layout = "parallel={sep_size: 2, sep_mode: ring_attn, num_microbatches: 2}"
        self.tune("many", "train={steps: null, epochs: 1}", layout, ranks=4)
        steps = read_metrics(self.folder / "many", "step")
        self.assertEqual(sum(step["tokens"] for step in steps), count_targets(self.chats))
        self.assertEqual([line["step"] for line in read_metrics(self.folder / "many", "eval")], [0, len(steps)])
        self.assertAlmostEqual(self.last("one")["loss"], self.last("many")["loss"], delta=1e-5)

    def test_short_conversations_fill_their_samples_and_some_are_held_out(self):
        chats = draw_chats(600, 3)
        write_chats(self.folder / "many/chats.bin", chats)
        out = self.tune("run", "data={path: many, sequence_length: null}").stdout
        self.assertRegex(out, r"540 training conversations .* (9[5-9]|100)\.\d% full; 60 validation")
        self.assertEqual(self.last("run")["total"], count_targets(chats[540:]))
        self.assertAlmostEqual(self.score("run")["loss"], self.last("run")["loss"], delta=1e-6)

    def test_a_long_conversation_is_never_cut_silently(self):
        short = "data.sequence_length=7"
        self.assertIn("data.long_conversations", self.tune("refused", short, status=2).stderr)
        self.assertIn("too long, and skipped", self.tune("skip", short, "data.long_conversations=skip").stdout)
        self.assertIn("too long, and cut", self.tune("cut", short, "data.long_conversations=cut").stdout)
        self.assertEqual(self.last("skip")["total"], count_targets([one for one in self.held_out if len(one) <= 8]))
        self.assertEqual(self.last("cut")["total"], count_targets([chat[:8] for chat in self.held_out]))

    def test_damaged_and_mixed_files_are_refused(self):
        path = self.folder / "data/train.bin"
        whole = path.read_bytes()
        for damage, cause in [
            (whole[:-3], "its header counts"),
            (whole[:-8] + struct.pack("<II", 2, 1), "its header counts"),
            (whole[:-4] + struct.pack("<I", 1), "other targets"),
            (whole[:32] + struct.pack("<I", 23) + whole[36:], "outside the vocabulary"),
            (struct.pack("<200H", *(i % 23 for i in range(200))), "only one of"),
        ]:
            path.write_bytes(damage)
            self.assertIn(cause, self.tune("run", "train.batch_size=30", words=["--overwrite"], status=2).stderr)

    def test_plain_documents_are_isolated_by_a_key(self):
        documents = [[3, 9, 4, 22], [7, 7, 1, 8, 22], [2, 22]]
        tokens = [token for document in documents for token in document] + [6]
        (self.folder / "plain").mkdir()
        (self.folder / "plain/val.bin").write_bytes(struct.pack(f"<{len(tokens)}H", *tokens))
        settings = ["data={path: plain, token_bits: 16, isolate_documents: true}"]
        refusal = self.vit_train("eval", "--model", FIXTURES / "gpt2", settings=settings, status=2)
        self.assertIn("end token", refusal.stderr)
        vocabulary = {"model": {"vocab": {f"w{i}": i for i in range(23)}}}
        (self.folder / "plain/tokenizer.json").write_text(json.dumps(vocabulary))
        (self.folder / "plain/tokenizer_config.json").write_text('{"eos_token": "w22"}')
        chats = [[*one, after] for one, after in zip(documents, (7, 2, 6), strict=True)]
        write_chats(self.folder / "one/val.bin", [[one[0], *(t | TARGET for t in one[1:])] for one in chats])
        wanted = self.score(FIXTURES / "gpt2", "data.path=one")["loss"]
        self.assertAlmostEqual(self.score(FIXTURES / "gpt2", *settings)["loss"], wanted, delta=1e-6)


class Samples(ChatCase):
    WRITING = "train={sample_prompts: 5, sample_tokens: 4, batch_size: 2}"

    def test_each_token_is_the_likeliest_on_any_layout(self):
        self.tune("one", self.WRITING, "optimizer.lr=0")
        samples = self.last("one")["samples"]
        prompts = [[token for token in chat if token < TARGET] for chat in self.held_out[:5]]
        chats = [p + [t | TARGET for t in one["tokens"]] for p, one in zip(prompts, samples, strict=True)]
        write_chats(self.folder / "written/val.bin", chats)
        score = self.score(FIXTURES / "llama", "data.path=written")
        self.assertEqual((score["correct"], score["total"]), (count_targets(chats), count_targets(chats)))
        self.assertGreater(score["total"], 10)
        for ranks, layout in [(8, "tp_mode: 3d, tp_size: 8"), (8, "pp_size: 2, sep_size: 2, num_microbatches: 2")]:
            self.tune(
                "many", self.WRITING, "optimizer.lr=0", f"parallel={{{layout}}}", ranks=ranks, words=["--overwrite"]
            )
            self.assertEqual(self.last("many")["samples"], samples)

    def test_what_it_writes_stays_text(self):
        text = "<b>é\x1b[2J\n# *a*"
        (self.folder / "text").mkdir()
        for name in ("train", "val"):
            (self.folder / f"text/{name}.txt").write_text(text * 40)
        settings = ["model={type: llama, max_position_embeddings: 40}", "data={source: files, path: text}"]
        settings += [
            "train={sample_prompts: 1, batch_size: 2, steps: 2}",
            "model={hidden_size: 8, num_attention_heads: 2}",
        ]
        out = self.vit_train(settings=[*settings, "output.dir=run"]).stdout
        self.assertIn("prompt | <b>é\\x1b[2J\n         | # *a*", out)
        self.assertTrue(self.last("run")["samples"][0]["prompt"].startswith(text))
        self.assertIn("    <b>é\\x1b[2J\n    # *a*".encode(), next(self.folder.glob("run/events.*")).read_bytes())
        self.vit_train("report", "run", "--output", "page.html")
        page = (self.folder / "page.html").read_text()
        self.assertNotIn("<b>é", page)
        self.assertIn("<b>é", html.unescape(page))
        self.assertLess(page.index("validation loss"), page.index("validation accuracy"))


class Lora(ChatCase):
    def test_every_way_to_name_the_result_scores_the_same(self):
        for base, saved in [("gpt2", "[wte]"), ("qwen3", "[norm]"), ("mixtral", "[]")]:
            self.tune(base, f"lora={{r: 2, modules_to_save: {saved}}}", "parallel.tp_size=2", base=base, ranks=2)
            first, last = (line["loss"] for line in read_metrics(self.folder / base, "eval"))
            self.assertGreater(abs(first - last), 1e-3)
            shutil.copytree(self.folder / base / "adapter", self.folder / f"{base}-moved")
            self.vit_train("export", "--model", f"{base}-moved", "--output", f"{base}-merged")
            for model in ("", "/adapter", "/checkpoints/step-00000004", "-moved", "-merged"):
                self.assertAlmostEqual(self.score(base + model, "data.path=data")["loss"], last, delta=1e-5, msg=model)
            self.tune(f"{base}-more", f"lora.init_from={base}/adapter", base=base)
            self.assertAlmostEqual(read_metrics(self.folder / f"{base}-more", "eval")[0]["loss"], last, delta=1e-5)

    def test_an_adapter_remembers_its_model_s_keys_and_its_base(self):
        self.tune("run", "lora.r=2", "model.rope_theta=3", "train.metric_for_best_model=loss")
        shutil.copytree(self.folder / "run/adapter", self.folder / "copy")
        for model, settings in [("copy", []), ("run/best_adapter", []), (FIXTURES / "llama", ["lora.init_from=copy"])]:
            loss = self.score(model, "data.path=data", *settings)["loss"]
            self.assertAlmostEqual(loss, self.last("run")["loss"], delta=1e-5)
        self.assertIn("other weights", self.tune("b", "lora.init_from=copy", "model.init_from=run", status=2).stderr)
        self.assertIn("was trained when", self.tune("b", "lora={init_from: copy, alpha: 9}", status=2).stderr)
        shutil.copytree(self.folder / "copy", self.folder / "b/adapter")
        for name in ("run", "b"):
            self.tune(name, words=["--overwrite"])
        self.assertEqual([path.parent.name for path in self.folder.glob("*/*adapter")], ["b"])

    def test_an_image_model_keeps_its_new_head(self):
        settings = [f"model={{init_from: {FIXTURES / 'vit'}, num_labels: 4}}", "data.source=generated", "lora.r=2"]
        self.vit_train(settings=[*settings, "train.steps=3", "optimizer.lr=0.05", "output.dir=run"])
        for model in ("run/model", "run/adapter", "run/checkpoints/step-00000003"):
            self.assertAlmostEqual(self.score(model)["loss"], self.last("run")["loss"], delta=1e-5)

    def test_only_the_targets_change_and_a_checkpoint_holds_only_adapters(self):
        self.tune("run", "lora={r: 2, target_modules: [v_proj]}", "precision=bf16")
        before, after = (
            read_tensors(one / "model.safetensors") for one in (FIXTURES / "llama", self.folder / "run/model")
        )
        self.assertEqual({name.split(".")[-2] for name in before if before[name] != after[name]}, {"v_proj"})
        checkpoint = self.folder / "run/checkpoints/step-00000004"
        self.assertFalse((checkpoint / "frozen").exists())
        self.assertNotIn("embed_tokens", (checkpoint / "manifest.json").read_text())
        config = json.loads((self.folder / "run/adapter/adapter_config.json").read_text())
        self.assertEqual((config["r"], config["lora_alpha"], config["target_modules"]), (2, 4, ["self_attn.v_proj"]))

    def test_a_run_resumes_on_another_layout_and_knows_its_base(self):
        lora = "lora={r: 3, dropout: 0.2}"
        self.tune("one", lora)
        shutil.copytree(FIXTURES / "llama", self.folder / "base")
        self.tune(
            "run", lora, "model.init_from=base", "train.max_steps=2", "parallel={tp_mode: 2d, tp_size: 4}", ranks=4
        )
        (self.folder / "base").rename(self.folder / "moved")
        self.assertIn("does not hold the base", self.tune("run", lora, "model.init_from=base", status=2).stderr)
        self.assertIn("other weights", self.tune("run", lora, base="llama_tied", status=2).stderr)
        self.assertIn("model.init_from", self.vit_train("eval", "--model", "run/adapter", status=2).stderr)
        self.tune("run", lora, "model.init_from=moved", "parallel={sharding_size: 3, sharding_stage: 3}", ranks=3)
        self.assertAlmostEqual(self.last("run")["loss"], self.last("one")["loss"], delta=1e-5)
        self.assertAlmostEqual(self.score("run/model")["loss"], self.last("one")["loss"], delta=1e-5)

    def test_refusals(self):
        for setting, cause in [
            ("lora={r: 2, target_modules: [q_proj, qkv]}", "qkv matches none"),
            ("lora={r: 2, target_modules: q_proj}", "needs brackets"),
            ("lora={r: 2, target_modules: '('}", "no regular expression"),
            ("lora={r: 2, modules_to_save: [head]}", "no module head"),
            ("lora={r: 2, modules_to_save: [q_proj]}", "one matrix here"),
            ("lora.alpha=4", "the whole model would train"),
        ]:
            self.assertIn(cause, self.tune("run", setting, status=2).stderr)
        self.assertIn("new tokens", self.tune("run", "lora.r=2", "model.vocab_size=30", status=2).stderr)
        self.assertIn("random weights", self.train("run", "lora.r=2", status=2).stderr)
        shutil.copytree(FIXTURES / "llama/adapter", self.folder / "adapter")
        path = self.folder / "adapter/adapter_config.json"
        plain = json.loads(path.read_text())
        for field, value in [("use_dora", True), ("rank_pattern", {"q_proj": 1}), ("init_lora_weights", "pissa")]:
            path.write_text(json.dumps(plain | {field: value}))
            self.assertIn(field, self.tune("run", "lora.init_from=adapter", status=2).stderr)
        path.write_text(json.dumps(plain))
        fewer = "lora={init_from: adapter, target_modules: [q_proj]}"
        self.assertIn("has no place", self.tune("run", fewer, status=2).stderr)

    def test_llama_3_8b_fits_and_saves_a_quarter_of_the_flops(self):
        recipe = ["--config", ROOT / "configs/recipes/llama3_8b_lora.yaml", "--json"]
        stage = json.loads(self.vit_train("describe", *recipe).stdout)["stages"][0]
        self.assertLess(stage["parameter_bytes"], 17 << 30)
        alone = ["parallel={tp_size: 8, pp_size: 1, sep_size: 1, recompute: false}"]
        plans = [self.vit_train("plan", *recipe, "--ranks", 8, settings=[*alone, f"lora.r={r}"]) for r in (16, "null")]
        lora, full = (json.loads(plan.stdout)["layouts"][0]["flops"] for plan in plans)
        self.assertLess(lora / full, 0.75)
