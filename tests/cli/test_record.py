"""What a run settles at its start: its data, its first weights, and what `eval` and `export` take from it."""

import json
import os
import shutil
import signal
import struct

from harness import ROOT, Case, list_checkpoints, read_metrics, read_model, read_tree, write_small_cifar
from test_pretrained import read_json, read_tensors

SIZES = "hidden_size: 8, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 6, max_position_embeddings: 8"
LLAMA = f"model={{type: llama, {SIZES}, initializer_range: 0.2}}"


class TokenCase(Case):
    def tokens(self, name, count):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(struct.pack(f"<{count}H", *(i * i % 23 for i in range(count))))
        return path

    def setUp(self):
        super().setUp()
        self.data = self.tokens("data.bin", 400)

    def run_to(self, step, *settings, name="run", words=(), **options):
        job = ["data.path=data.bin", "train={batch_size: 4, steps: 9}", f"train.max_steps={step}", f"output.dir={name}"]
        pretrained = any(setting.startswith("model.init_from") for setting in settings)
        return self.vit_train(*words, settings=[*([] if pretrained else [LLAMA]), *job, *settings], **options)

    def score(self, model, *settings):
        return json.loads(self.vit_train("eval", "--json", "--model", model, settings=settings).stdout)


class Data(TokenCase):
    def test_one_changed_token_anywhere_is_other_data(self):
        data = self.tokens("data.bin", 300_000)
        job = ["data.val_fraction=0.0001"]
        self.run_to(1, *job, ranks=2)
        whole = data.read_bytes()
        data.write_bytes(whole[:4000] + b"\x16" + whole[4001:])
        self.assertIn("--set model.init_from=run", self.run_to(2, *job, status=2).stderr)
        self.assertIn("has changed since the run", self.vit_train("eval", "--model", "run", status=2).stderr)
        data.write_bytes(whole)  # at another time
        self.assertIn("resume   after step 1,", self.run_to(2, *job).stdout)

    def test_files_of_the_same_sizes_and_times_are_not_read_again(self):
        self.need("strace", "true")
        data = self.tokens("data.bin", 300_000).resolve()
        job = ["data.val_fraction=0.0001"]
        self.run_to(1, *job)

        def reads_it_whole(step):
            self.run_to(step, *job, prefix=["strace", "-f", "-o", "calls", "-P", data, "-e", "pread64"])
            return "= 600000" in (self.folder / "calls").read_text()

        self.assertFalse(reads_it_whole(2))
        os.utime(data, (1, 1))
        self.assertTrue(reads_it_whole(3))

    def test_eval_knows_the_run_s_data_under_any_name(self):
        self.run_to(2)
        shutil.copy(self.data, self.folder / "copy.bin")
        wanted = read_metrics(self.folder / "run", "eval")[-1]
        for model, path in [("run", "data.bin"), ("run/model", "copy.bin")]:
            got = self.score(model, f"data.path={path}")
            self.assertEqual((got["split"], got["total"]), ("val", 39))
            self.assertAlmostEqual(got["loss"], wanted["loss"], 5)
        more = self.vit_train("eval", "--model", "run", settings=["data.val_fraction=0.5"], status=2)
        self.assertIn("has trained on all but 0.1", more.stderr)

    def test_a_score_on_a_part_of_the_training_data_is_called_so(self):
        for name, count in {"train_0": 400, "train_1": 300, "val": 50, "test": 60}.items():
            self.tokens(f"all/{name}.bin", count)
        self.run_to(1, "data.path=all")
        (self.folder / "link.bin").symlink_to("all/train_1.bin")
        for path, wanted in [
            ("all/train_0.bin", ("train", 399)),
            ("link.bin", ("train", 299)),
            ("all/test.bin", ("test", 59)),
            ("data.bin", ("test", 399)),
        ]:
            got = self.score("run", f"data.path={path}")
            self.assertEqual((got["split"], got["total"]), wanted)

    def test_a_tokenizer_that_is_named_later_is_exported_or_refused(self):
        for name, size in {"mine": 23, "large": 24}.items():
            vocabulary = {f"word{i}": i for i in range(size)}
            (self.folder / f"{name}.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
        mine, large, size = "data.tokenizer=mine.json", "data.tokenizer=large.json", "model.vocab_size=23"
        self.run_to(1, size)
        self.assertIn("began with none", self.run_to(2, size, mine, status=2).stderr)
        export = ["export", "--model", "run", "--output", "out"]
        self.assertIn("has 24 tokens", self.vit_train(*export, settings=[large], status=2).stderr)
        self.vit_train(*export, settings=[mine])
        self.assertEqual(read_json(self.folder / "out/tokenizer.json"), read_json(self.folder / "mine.json"))

        self.run_to(1, mine, name="with")
        self.assertIn("began with another", self.run_to(2, large, name="with", status=2).stderr)
        self.run_to(2, mine, name="with")
        (self.folder / "mine.json").unlink()
        self.run_to(3, mine, name="with")
        self.vit_train("export", "--model", "with", "--output", "again", settings=[mine])
        self.assertTrue((self.folder / "again/tokenizer.json").exists())

    def test_eval_scores_no_image_of_cifar_that_was_trained_on(self):
        for name in ("cifar", "copy"):
            write_small_cifar(self.folder / name)
        self.train("run", "data={source: files, path: cifar}", "train.batch_size=4")
        for name, cause in (("cifar", "has held none out"), ("copy", "has no such split")):
            job = [f"data.path={name}", "data.eval_split=val"]
            self.assertIn(cause, self.vit_train("eval", "--model", "run", settings=job, status=2).stderr)


class Weights(TokenCase):
    def test_a_run_needs_nothing_more_of_init_from_and_takes_no_other(self):
        for seed, name in enumerate(["first", "second"]):
            self.run_to(1, f"seed={seed}", name=f"of {name}")
            (self.folder / f"of {name}/model").rename(self.folder / name)
            (self.folder / name / "generation_config.json").write_text(json.dumps({"max_length": seed}))
        self.run_to(1, "model.init_from=first")
        (self.folder / "first").rename(self.folder / "moved")
        self.assertIn("not known to hold the weights", self.run_to(2, "model.init_from=second", status=2).stderr)
        self.run_to(2, "model.init_from=moved")
        shutil.rmtree(self.folder / "moved")
        self.run_to(3, "model.init_from=first")
        (self.folder / "second").rename(self.folder / "first")
        self.assertIn("not known to hold the weights", self.run_to(4, "model.init_from=first", status=2).stderr)

        self.data.unlink()
        self.vit_train("export", "--model", "run/checkpoints/step-00000003", "--output", "out")
        for folder in ("run/model", "out"):
            self.assertEqual(read_json(self.folder / folder / "generation_config.json"), {"max_length": 0})

    def test_a_run_s_folder_means_its_newest_weights(self):
        self.run_to(1)
        self.assertEqual(self.score("run")["model"], "run/model")
        shutil.copytree(self.folder / "run/model", self.folder / "older")
        self.run_to(2)
        shutil.copytree(self.folder / "older", self.folder / "run/model", dirs_exist_ok=True)
        self.assertEqual(self.score("run")["model"], "run/checkpoints/step-00000002")

    def test_eval_does_not_choose_between_a_run_and_another_model(self):
        self.run_to(1, name="base")
        self.run_to(1, name="runs/default")
        self.run_to(1, "model.init_from=base")
        job = ["model.init_from=base", "data.path=data.bin"]
        self.assertIn("Choose one with --model", self.vit_train("eval", settings=job, status=2).stderr)
        self.assertIn("from run/model", self.vit_train("eval", settings=[*job, "output.dir=run"]).stdout)

    def test_an_export_can_be_bf16_and_sharded(self):
        self.run_to(1)
        wanted = read_tensors(self.folder / "run")
        (self.folder / "run/model/README.md").write_text("mine")
        self.run_to(1, "output={dtype: bf16, max_shard_bytes: 500}", words=["--overwrite"])
        model = self.folder / "run/model"
        homes = read_json(model / "model.safetensors.index.json")["weight_map"]
        self.assertEqual({path.name for path in model.glob("*.safetensors")}, set(homes.values()))
        self.assertGreater(len(set(homes.values())), 2)
        self.assertEqual(read_json(model / "config.json")["dtype"], "bfloat16")
        for name, (_, values) in wanted.items():
            data = (model / homes[name]).read_bytes()
            start = 8 + struct.unpack_from("<Q", data)[0]
            self.assertLessEqual(len(data) - start, 500)
            begin, end = json.loads(data[8:start])[name]["data_offsets"]
            halves = struct.iter_unpack("2s", data[start + begin : start + end])
            for (half,), value in zip(halves, values, strict=True):
                self.assertLessEqual(abs(struct.unpack("<f", b"\0\0" + half)[0] - value), abs(value) / 2**8)

        self.assertLess(abs(self.score("run/model")["loss"] - self.score("run")["loss"]), 0.05)
        self.vit_train("export", "--model", "run", "--output", "out/model")
        self.assertEqual(read_tensors(self.folder / "out"), wanted)
        self.run_to(2)
        self.assertEqual(sorted(os.listdir(model)), ["README.md", "config.json", "model.safetensors"])

    def test_a_kill_leaves_the_old_model_or_the_new_one(self):
        self.need("strace", "true")
        run = self.folder.resolve() / "run"
        self.run_to(1, name=run)
        before = read_tree(run / "model")
        trace = ["strace", "-o", os.devnull, "-P", run / "model.partial", "-e"]
        self.run_to(2, name=run, prefix=[*trace, "inject=renameat2:signal=KILL"], status=-signal.SIGKILL)
        self.assertEqual(read_tree(run / "model"), before)

        # As a kill leaves it on a file system that cannot swap two folders.
        (run / "model").rename(run / "model.replaced")
        self.assertIn("already finished", self.run_to(2, name=run).stdout)
        self.run_to(3, name=run, prefix=[*trace, "inject=renameat2:error=EINVAL:when=1"])
        self.assertEqual(read_json(run / "model/config.json")["vit_train_step"], 3)
        self.assertEqual(list(run.glob("model.*")), [])

    def test_describe_gives_a_checkpoint_s_size(self):
        vocabulary = {letter * 999: i for i, letter in enumerate("abcdefghijklmnopqrstuvw")}
        (self.folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
        job = ["optimizer.name=muon", "model.vocab_size=23"]
        self.run_to(1, *job)
        checkpoint = self.folder / "run/checkpoints/step-00000001"
        manifest = read_json(checkpoint / "manifest.json")
        texts = sum((checkpoint / name).stat().st_size for name in ("config.yaml", "config.json", "tokenizer.json"))
        said = json.loads(self.run_to(1, *job, words=["describe", "--json"]).stdout)
        self.assertEqual(said["checkpoint_bytes"], 4 * manifest["parts"][0]["values"] + texts)


class Choices(TokenCase):
    def rates(self):
        return [line["lr"] for line in read_metrics(self.folder / "run", "step")]

    def test_a_run_in_steps_has_no_milestones_in_epochs(self):
        self.tokens("data.bin", 40)
        self.run_to(32, "train={steps: 32, eval_every_steps: 32}", "checkpoint.keep=0")
        self.assertEqual(set(self.rates()), {0.001})

    def test_a_flag_changes_the_rate_of_a_resumed_run(self):
        self.run_to(1)
        self.assertIn("With --change-lr", self.run_to(2, "optimizer.lr=0.5", status=2).stderr)
        self.assertIn("seed is 1", self.run_to(2, "seed=1", words=["--change-lr"], status=2).stderr)
        self.assertIn("from 0.001 at step 1 to 0.5", self.run_to(2, "optimizer.lr=0.5", words=["--change-lr"]).stdout)
        self.run_to(3, "optimizer.lr=0.5")
        self.assertEqual(self.rates(), [0.001, 0.5, 0.5])

    def test_patience_counts_evaluations(self):
        job = ["train={steps: 99, metric_for_best_model: loss, early_stopping_patience: 3}", "optimizer.lr=0"]
        self.run_to(8, *job, "train.eval_every_steps=4")
        self.run_to(99, *job, "train.eval_every_steps=1")
        self.assertEqual([line["step"] for line in read_metrics(self.folder / "run", "eval")], [4, 8, 9, 10])

    def test_the_test_split_chooses_no_model(self):
        job = ["train.metric_for_best_model=loss", "data.eval_split=test"]
        self.assertIn("the test split may not choose", self.run_to(1, *job, status=2).stderr)

    def test_a_resumed_run_keeps_its_precision(self):
        self.run_to(1, "precision=bf16")
        self.run_to(2)
        self.assertIn("precision: bf16", (self.folder / "run/config.yaml").read_text())

    def test_describe_takes_the_precision_that_suits_the_machine(self):
        for settings, precision in [([], "fp32"), (["parallel.machine=h100"], "bf16")]:
            self.assertIn(f", {precision}\n", self.vit_train("describe", settings=["device=cpu", *settings]).stdout)


class Format2(TokenCase):
    """tests/checkpoint/format_2 was written once, by a version that had that format. Never replace it."""

    SAMPLE = ROOT / "tests/checkpoint/format_2"
    MUON = "optimizer={name: muon, lr: 0.03}"

    def setUp(self):
        super().setUp()
        shutil.copytree(self.SAMPLE, self.folder, dirs_exist_ok=True)

    def test_its_run_continues(self):
        for step in (3, 5):
            self.assertIn("resume", self.run_to(step, self.MUON).stdout)
        lines = read_metrics(self.folder / "run", "step")[2:]
        for line, loss in zip(lines, read_json(self.SAMPLE / "next_losses.json"), strict=True):
            self.assertLess(abs(line["loss"] - loss), 1e-4)
        self.assertEqual(list_checkpoints(self.folder / "run"), ["step-00000003", "step-00000005"])

    def test_its_run_on_a_folder_of_images_continues(self):
        sizes = "hidden_size: 4, num_hidden_layers: 1, num_attention_heads: 1, intermediate_size: 4"
        job = [f"model={{{sizes}}}", "model={image_size: 4, patch_size: 2, initializer_range: 0.5, freeze_layers: 0}"]
        job += ["data.path=pictures", "train={batch_size: 2, max_steps: 5}", "output.dir=classifier"]
        self.assertIn("resume   after step 2,", self.vit_train(settings=job).stdout)
        run = self.folder / "classifier"
        for line, loss in zip(read_metrics(run, "step"), read_json(run / "next_losses.json"), strict=True):
            self.assertLess(abs(line["loss"] - loss), 1e-4)

    def test_its_checkpoint_serves_as_a_model(self):
        self.vit_train("export", "--model", "run/checkpoints/step-00000002", "--output", "out/model")
        self.assertEqual(read_model(self.folder / "out"), read_model(self.folder / "run"))
        self.assertAlmostEqual(self.score("run")["loss"], read_metrics(self.folder / "run", "eval")[-1]["loss"], 5)

    def test_on_other_data_it_says_how_to_go_on(self):
        self.tokens("data.bin", 399)
        self.assertIn("--set model.init_from=run --set output.dir", self.run_to(3, self.MUON, status=2).stderr)
        self.run_to(1, self.MUON, "model.init_from=run", name="next")
