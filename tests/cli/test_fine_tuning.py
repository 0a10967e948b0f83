"""Frozen layers and Muon in checkpoints, the best model, early stopping, and checkpoints that serve as models."""

import json
import math
import shutil

from harness import Case, list_checkpoints, read_metrics, read_model, read_tree
from test_pretrained import read_json, read_tensors

SHORT = ["data={max_train_images: 40, max_test_images: 20}", "train.batch_size=10"]


class Resuming(Case):
    def test_parameters_with_less_state_resume_as_the_same_run(self):
        for name, *job in [
            ("frozen", "model.freeze_layers=1", "optimizer.layer_decay=0.5", "train.weight_average=0.5"),
            ("muon", "optimizer={name: muon, eps: 0.001}"),
            ("dinov2", "model={type: dinov2, intermediate_size: 48, freeze_layers: all}"),
        ]:
            with self.subTest(name):
                self.train(name, *SHORT, *job, "train.max_steps=5")
                self.train(name + "_resumed", *SHORT, *job)
                self.train(name + "_resumed", *SHORT, *job, "train.max_steps=5")
                self.assertEqual(read_model(self.folder / f"{name}_resumed"), read_model(self.folder / name))
                self.train(name + "_split", *SHORT, *job, "parallel={tp_size: 2, sharding_size: 2}", ranks=4)
                self.train(name + "_split", *SHORT, *job, "train.max_steps=5", "parallel.pp_size=2", ranks=2)
                losses = (read_metrics(self.folder / run, "eval")[-1]["loss"] for run in (name, name + "_split"))
                self.assertTrue(math.isclose(*losses, abs_tol=1e-4))

    def test_frozen_weights_are_stored_once_and_exported_as_they_came(self):
        def tensor(run, name="vit.encoder.layer.0.output.dense.weight"):
            header, data = read_model(self.folder / run)
            return data[slice(*header[name]["data_offsets"])]

        self.train("base")
        job = ["model={init_from: base, freeze_layers: 1}", "precision=bf16", "checkpoint.every_steps=1"]
        self.train("run", *job, "parallel.tp_size=2", ranks=2)
        wanted = tensor("base")
        shutil.rmtree(self.folder / "base")
        self.train("run", *job, "train.max_steps=4")
        self.assertEqual(tensor("run"), wanted)
        parts = list(self.folder.glob("run/checkpoints/step-*/frozen/part-00000.bin"))
        self.assertEqual((len(parts), len({part.stat().st_ino for part in parts})), (2, 1))

        shutil.copytree(parts[0].parents[1], self.folder / "alone")
        self.vit_train("export", "--model", "alone", "--output", "copy/model")
        self.assertEqual(tensor("copy"), wanted)

    def test_keys_that_contradict_each_other_are_refused(self):
        for setting, cause in [
            ("model.freeze_layers=3", "too large when model.num_hidden_layers is 2"),
            ("train.early_stopping_patience=2", "no score to watch"),
            ("train.class_weights=[1, 2]", "model.num_labels is 10"),
            ("optimizer={name: muon, momentum: 1}", "must be below 1"),
            ("optimizer={lr: 0, head_lr: 1}", "no schedule to follow"),
            ("model.type=dinov2", "must be a multiple"),
            ("model.init_from=google/vit-base", "hf download google/vit-base --local-dir vit-base"),
            ("model.init_from=timm/vit_tiny_patch16_224", "timm's own format is not read"),
        ]:
            self.assertIn(cause, self.train("run", setting, status=2).stderr)

    def test_a_preset_gives_the_standard_size(self):
        for settings, parameters in [
            (["model={preset: base, num_labels: 1000}"], "86,567,656"),
            (["model={preset: small, type: dinov2, num_labels: 1}"], "21,629,569"),
        ]:
            self.assertIn(f"model    {parameters} parameters", self.vit_train("describe", settings=settings).stdout)


class Best(Case):
    # Four images are soon learned by heart, and the test loss then rises.
    JOB = (
        "data={max_train_images: 4, max_test_images: 20}",
        "train={batch_size: 2, max_steps: null, epochs: 30, eval_every_epochs: 2, metric_for_best_model: loss}",
        "optimizer.lr=0.01",
    )

    def test_the_best_model_is_kept_and_patience_ends_the_run(self):
        job = [*self.JOB, "train.early_stopping_patience=3"]
        self.assertIn("stopping early", self.train("run", *job).stdout)
        lines = read_metrics(self.folder / "run", "eval")
        best = min(lines, key=lambda line: line["loss"])
        self.assertEqual([line["step"] for line in lines], list(range(4, best["step"] + 13, 4)))
        self.assertEqual(read_json(self.folder / "run/best/score.json"), {"step": best["step"], "loss": best["loss"]})
        answer = json.loads(self.vit_train("eval", "--json", "--model", "run/best").stdout)
        self.assertLess(abs(answer["loss"] - best["loss"]), 1e-5)

        before = read_tree(self.folder / "run")
        self.assertIn("has stopped early", self.train("run", *job).stdout)
        self.assertEqual(read_tree(self.folder / "run"), before)

        self.train("resumed", *job, f"train.max_steps={best['step'] + 4}", ranks=2)
        self.train("resumed", *job)
        self.assertEqual(read_metrics(self.folder / "resumed", "eval")[-1]["step"], lines[-1]["step"])
        self.assertEqual(read_json(self.folder / "resumed/best/score.json")["step"], best["step"])
        self.train("run", *job, "train.early_stopping_patience=4")
        self.assertGreater(len(read_metrics(self.folder / "run", "eval")), len(lines))
        self.assertIn(
            "--overwrite would remove",
            self.train("run", "model.init_from=run/best", words=["--overwrite"], status=2).stderr,
        )

    def test_saving_every_few_epochs(self):
        self.train("run", *self.JOB, "train.epochs=7", "checkpoint={every_epochs: 3, keep: 9}")
        self.assertEqual(list_checkpoints(self.folder / "run"), [f"step-{step:08}" for step in (6, 12, 14)])


class Checkpoints(Case):
    def test_a_stopped_run_serves_as_its_model_would(self):
        language = [
            "model={patch_size: 4, type: gpt2}",
            "data={sequence_length: 8, max_train_images: null, max_test_images: null}",
        ]
        for name, job in [
            ("vit", ["train.weight_average=0.5"]),
            ("dinov2", ["model={type: dinov2, intermediate_size: 48}"]),
            ("gpt2", language),
        ]:
            with self.subTest(name):
                self.train(name, *SHORT, *job, "parallel={tp_mode: 2d, tp_size: 2}", ranks=2)
                (self.folder / f"{name}_kept").mkdir()
                shutil.move(self.folder / name / "model", self.folder / f"{name}_kept")
                self.vit_train(
                    "export",
                    "--model",
                    name,
                    "--output",
                    f"{name}_out/model/",
                    settings=["parallel.tp_size=3"],
                    ranks=3,
                )
                self.assertEqual(read_model(self.folder / f"{name}_out"), read_model(self.folder / f"{name}_kept"))
                self.assertEqual(
                    *(read_json(self.folder / f"{name}_{run}/model/config.json") for run in ("out", "kept"))
                )
                answer = json.loads(
                    self.vit_train("eval", "--json", "--model", f"{name}/checkpoints/step-00000002").stdout
                )
                self.assertLess(abs(answer["loss"] - read_metrics(self.folder / name, "eval")[-1]["loss"]), 1e-5)

        for source in ("vit", "vit_kept"):
            self.train(f"from_{source}", *SHORT, f"model={{init_from: {source}, image_size: 40, num_labels: 3}}")
        self.assertEqual(read_tensors(self.folder / "from_vit"), read_tensors(self.folder / "from_vit_kept"))
        self.train("vit", *SHORT, "train={weight_average: 0.5, max_steps: 3}")
        tuned = "model={init_from: vit, image_size: 40, num_labels: 3}"
        self.assertIn("resume", self.train("from_vit", *SHORT, tuned, "train.max_steps=3").stdout)
        self.assertIn(
            "exists already", self.vit_train("export", "--model", "gpt2", "--output", "vit_out", status=2).stderr
        )
