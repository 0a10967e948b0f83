"""Checkpoints: what continues a run, and what must not."""

import json
import shutil
import subprocess
import sys

from harness import (
    BINARY,
    MPIRUN,
    ROOT,
    Case,
    list_checkpoints,
    read_metrics,
    read_model,
    read_tree,
    write_small_cifar,
)

DROPOUT = "model={hidden_dropout_prob: 0.2, attention_probs_dropout_prob: 0.1}"
FILES = ["data={source: files, path: data}", "train.batch_size=6"]  # three steps an epoch


def history(folder):
    return [line | {"seconds": 0} for line in read_metrics(folder, "step")]


def flip_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


class Continuing(Case):
    def setUp(self):
        super().setUp()
        write_small_cifar(self.folder / "data")

    def test_an_unchanged_layout_continues_to_the_bit(self):
        for name, ranks, settings in [
            ("fp16", 0, ["precision=fp16", "train.batch_size=1"]),
            ("sgd", 0, ["optimizer={name: sgd, momentum: 0.9}", "schedule={name: cosine, warmup_epochs: 1}"]),
            ("average", 2, ["train.weight_average=0.8", "model.drop_path_rate=0.4", "parallel.sharding_size=2"]),
            ("bf16", 4, ["precision=bf16", "parallel={tp_mode: 2d, tp_size: 2, sharding_size: 2}"]),
        ]:
            job = [*FILES, DROPOUT, *settings]
            self.train(f"{name}-whole", *job, "train.max_steps=7", ranks=ranks)
            self.train(name, *job, "train.max_steps=4", ranks=ranks)
            self.assertIn("resume   after step 4,", self.train(name, *job, "train.max_steps=7", ranks=ranks).stdout)
            self.assertEqual(history(self.folder / name), history(self.folder / f"{name}-whole"))
            self.assertEqual(read_model(self.folder / name), read_model(self.folder / f"{name}-whole"))
        manifest = json.loads((self.folder / "fp16/checkpoints/step-00000007/manifest.json").read_text())
        self.assertLess(manifest["loss_scale"], 65536)
        whole = json.loads((self.folder / "fp16-whole/checkpoints/step-00000007/manifest.json").read_text())
        self.assertEqual(manifest["calm_steps"], whole["calm_steps"])

    def test_a_pipeline_with_zero_continues_in_2d(self):
        job = [*FILES, DROPOUT, "optimizer={lr: 0.01, eps: 0.001}"]
        self.train("whole", *job, "train.max_steps=8")
        self.train("run", *job, "parallel={pp_size: 2, num_microbatches: 2, sharding_size: 3}", ranks=6)
        self.train("run", *job, "train.max_steps=8", "parallel={tp_mode: 2d, tp_size: 4}", ranks=4)
        for got, wanted in zip(history(self.folder / "run"), history(self.folder / "whole"), strict=True):
            for key in ("loss", "grad_norm"):
                self.assertLess(abs(got[key] / wanted[key] - 1), 1e-4)

    def test_replicas_are_written_once_and_through_a_small_buffer(self):
        job = [*FILES, "model={hidden_size: 192, intermediate_size: 256}", "parallel.tp_size=2", "train.max_steps=4"]
        self.train("run", *job, "checkpoint.buffer_mib=1", ranks=4)
        folder = self.folder / "run/checkpoints"
        values = [part["values"] for part in json.loads((folder / "step-00000003/manifest.json").read_text())["parts"]]
        model = read_model(self.folder / "run")
        self.assertEqual(4 * sum(values), 3 * len(model[1]))
        self.assertGreater(4 * min(values), 2**20)
        for first, second in (values[0::2], values[1::2]):  # the two replicas of a shard
            self.assertLess(abs(first / second - 1), 0.3)

        shutil.rmtree(folder / "step-00000004")
        shutil.rmtree(self.folder / "run/model")
        self.assertIn("resume   after step 3,", self.train("run", *job, ranks=4).stdout)
        self.assertEqual(read_model(self.folder / "run"), model)

    def test_format_1_opens(self):
        """These files were written once, by `mpirun -np 4 vit_train --config` their own config. Never replace them."""
        sample = ROOT / "tests/checkpoint/format_1"
        shutil.copytree(sample, self.folder / "run/checkpoints")
        config = sample / "step-00000002/config.yaml"
        done = self.vit_train("--config", config, settings=["parallel.tp_size=1", "train.max_steps=5"])
        self.assertIn("resume   after step 2,", done.stdout)
        wanted = json.loads((sample / "next_losses.json").read_text())
        for line, loss in zip(history(self.folder / "run"), wanted, strict=True):
            self.assertLess(abs(line["loss"] - loss), 1e-4)

    def test_only_the_newest_are_kept(self):
        self.train("run", *FILES, "train.max_steps=7", "checkpoint={every_steps: 2, keep: 4}")
        self.assertEqual(list_checkpoints(self.folder / "run"), [f"step-0000000{step}" for step in (3, 4, 6, 7)])
        self.train("none", *FILES, "checkpoint.keep=0")
        self.assertFalse((self.folder / "none/checkpoints").exists())
        self.assertIn("already finished", self.train("none", *FILES).stdout)
        self.assertIn("no checkpoint to continue", self.train("none", *FILES, "train.max_steps=3", status=2).stderr)

    def test_a_finished_run_says_so_and_an_interrupted_end_is_completed(self):
        self.train("run")
        run, before = self.folder / "run", read_tree(self.folder)
        self.assertRegex(self.train("run", ranks=2).stdout, r"^this run has already finished.*output.dir=FOLDER\n$")
        self.assertEqual(read_tree(self.folder), before)

        shutil.rmtree(run / "model")
        (run / "metrics.jsonl").write_bytes(before[run / "metrics.jsonl"][:-20])
        self.train("run")
        self.assertEqual(read_tree(self.folder), before)

    def test_another_experiment_is_refused_and_nothing_is_touched(self):
        write_small_cifar(self.folder / "other", salt=1)
        self.train("run", *FILES)
        before = read_tree(self.folder)
        for setting, message in [
            ("optimizer.lr=0.5", "optimizer.lr is 0.5 (--set optimizer.lr=0.5), but run already holds a run"),
            ("model.hidden_size=12", "model.hidden_size is 12"),
            ("precision=bf16", "precision is bf16"),
            ("seed=1", "seed is 1"),
            ("data.path=other", "holds other data"),
        ]:
            errors = self.train("run", *FILES, "train.max_steps=4", setting, status=2).stderr
            self.assertIn(message, errors)
            self.assertIn("--set output.dir=FOLDER", errors)
        self.assertEqual(read_tree(self.folder), before)

        for old, new in [("data", "moved"), ("run", "renamed")]:
            (self.folder / old).rename(self.folder / new)
        changes = ["data.path=moved", "device=cpu", "cuda.graphs=false", "train={max_steps: null, epochs: 2}"]
        self.train("renamed", *FILES, *changes)
        self.assertEqual([line["step"] for line in read_metrics(self.folder / "renamed", "eval")], [2, 3, 6])

    def test_a_run_without_a_checkpoint_starts_again(self):
        self.train("run")
        wanted = history(self.folder / "run")
        for name in ("model", "checkpoints"):
            shutil.rmtree(self.folder / "run" / name)
        self.assertIn("lost     steps 1 to 2,", self.train("run").stdout)
        self.assertEqual(history(self.folder / "run"), wanted)

    def test_a_checkpoint_outranks_init_from(self):
        self.train("base")
        self.train("whole", "model.init_from=base/model", "train.max_steps=4")
        self.train("run", "model.init_from=base/model")
        (self.folder / "base/model/model.safetensors").unlink()
        self.train("run", "model.init_from=base/model", "train.max_steps=4")
        self.assertEqual(read_model(self.folder / "run"), read_model(self.folder / "whole"))

    def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(self):
        self.train("whole", *FILES, "train.max_steps=5")
        self.train("sound", *FILES, "train.max_steps=4")
        for i, (name, damage) in enumerate(
            [
                ("part-00000.bin", lambda path: path.write_bytes(path.read_bytes()[:1000])),
                ("part-00000.bin", lambda path: flip_bit(path, 70000)),
                ("part-00000.bin", lambda path: flip_bit(path, -1)),
                ("part-00000.bin", lambda path: path.unlink()),
                ("manifest.json", lambda path: path.write_text("")),
                ("manifest.json", lambda path: flip_bit(path, path.read_text().index('"calm_steps":') + 13)),
                ("config.yaml", lambda path: flip_bit(path, 7)),
                ("record.json", lambda path: path.unlink()),
                ("preprocessor_config.json", lambda path: flip_bit(path, 7)),
            ]
        ):
            run = shutil.copytree(self.folder / "sound", self.folder / str(i))
            damage(run / "checkpoints/step-00000004" / name)
            done = self.train(run, *FILES, "train.max_steps=5")
            self.assertRegex(done.stderr, f"warning: the checkpoint of step 4 cannot be used.*{name}")
            self.assertEqual(history(run), history(self.folder / "whole"))
            self.assertEqual(list_checkpoints(run), ["step-00000003", "step-00000004.damaged", "step-00000005"])

    def test_damage_that_one_rank_sees_sends_all_back(self):
        job = [*FILES, "parallel.pp_size=2", "train.max_steps=4"]
        self.train("run", *job, ranks=2)
        wanted = history(self.folder / "run")
        flip_bit(self.folder / "run/checkpoints/step-00000004/part-00001.bin", 9)
        done = self.train("run", *job, "train.max_steps=5", ranks=2)
        self.assertEqual(done.stderr.count("before: rank 1: run/checkpoints"), 1)
        self.assertIn("resume   after step 3,", done.stdout)
        self.assertEqual(history(self.folder / "run")[:-1], wanted)

    def test_a_newer_format_or_no_whole_checkpoint_is_refused(self):
        self.train("run", *FILES, "train.max_steps=4")
        manifests = sorted(self.folder.glob("run/checkpoints/*/manifest.json"))
        manifests[1].write_text(manifests[1].read_text().replace('"format_version":3', '"format_version":4'))
        self.assertIn("format_version is 4", self.train("run", *FILES, status=2).stderr)
        for manifest in manifests:
            manifest.write_text("{")
        before = read_tree(self.folder)
        self.assertIn("no checkpoint in run/checkpoints is whole", self.train("run", *FILES, status=2).stderr)
        self.assertEqual(read_tree(self.folder), before)

    def test_random_kills_lose_nothing(self):
        script = [sys.executable, ROOT / "scripts/dev/kill_and_resume.py", "--binary", BINARY, "--mpirun", MPIRUN[0]]
        done = subprocess.run([*script, "--steps=45", "--kills=6"], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
