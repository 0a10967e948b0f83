"""What a user sees: exit statuses, messages and files."""

import json
import os
import pty
import re
import subprocess

from harness import ENVIRONMENT, ROOT, TINY, Case, command, read_metrics, read_model


class Arguments(Case):
    def test_help_and_version(self):
        self.assertIn("mpirun -np 8 vit_train --config", self.vit_train("--help").stdout)
        self.assertRegex(self.vit_train("--version", ranks=2).stdout, r"^vit_train \d+\.\d+\.\d+\n$")

    def test_an_error_is_reported_once_and_touches_nothing(self):
        (self.folder / "run.yaml").write_text("parallel:\n  tp_size: 2\n")
        for words, message in [
            (
                ["--config", "run.yaml"],
                "3 ranks, but the parallel sizes multiply to 2: parallel.tp_size is 2 (run.yaml:2)",
            ),
            (["--set", "train.epoch=1"], "did you mean train.epochs?"),
            (["--frobnicate"], "--frobnicate"),
            ([], "data.path is"),
        ]:
            self.assertEqual(self.vit_train(*words, ranks=3, status=2).stderr.count(message), 1, message)
        self.assertEqual(os.listdir(self.folder), ["run.yaml"])

    def test_ranks_with_different_configs_refuse_to_start(self):
        first, second = (command(1, [], [*TINY, f"optimizer.lr={lr}"]) for lr in (0.1, 0.2))
        words = [*first, ":", *second[2:]]
        done = subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 2)
        self.assertIn("rank 1: this rank and rank 0 have read different configs", done.stderr)

    def test_a_model_that_cannot_fit_is_refused(self):
        done = self.train("run", "model.hidden_size=1048576", "model.num_hidden_layers=64", status=2)
        self.assertIn("of memory on a host that has", done.stderr)
        done = self.train("run", "model={hidden_size: 1048576, image_size: 4096}", "train.batch_size=1e6", status=2)
        self.assertIn("more memory than any machine has", done.stderr)
        capped = ["bash", "-c", 'ulimit -v 2000000 -t 20 && exec "$@"', "-"]
        done = self.train(
            "run", "device=cpu", "model={hidden_size: 4096, num_hidden_layers: 3}", prefix=capped, status=2
        )
        self.assertIn("in a process that ulimit -v limits to 1.9 GiB", done.stderr)
        self.assertEqual(os.listdir(self.folder), [])


class Describe(Case):
    def test_a_key_without_effect_draws_a_warning(self):
        for word in ["describe", "plan"]:
            done = self.vit_train(word, "--json", settings=["checkpoint={keep: 0, every_steps: 5}"])
            self.assertRegex(done.stderr, "^warning: checkpoint.every_steps is 5 .* no effect")

    def test_json_has_groups_and_shapes(self):
        done = self.vit_train("describe", "--config", ROOT / "configs/3d.yaml", "--ranks", "016", "--json")
        rank = json.loads(done.stdout)["ranks"][0]
        wanted = {"dp": [0, 8], "data": [0, 8], "pp": [0], "sharding": [0], "sep": [0], "tp": list(range(8))}
        self.assertEqual(rank["groups"], wanted | {"output": [0, 4], "input": [0, 2], "weight": [0, 1]})
        head = next(parameter for parameter in rank["parameters"] if parameter["name"] == "classifier.weight")
        self.assertEqual((head["global_shape"], head["local_shape"]), ([256, 10], [64, 5]))

    def test_tables_show_the_schedule_and_the_hosts(self):
        text = self.vit_train("describe", "--config", ROOT / "configs/hybrid.yaml", "--ranks-per-host", 8).stdout
        self.assertIn("Schedule 1f1b: 20.0% idle", text)
        self.assertRegex(text, r"\n1 +1 +\.\.\.F0 B0    F1 ")
        self.assertRegex(text, r"\npp +2 +crosses hosts\n")
        self.assertRegex(text, r"\ntp +4 +within a host\n")


class Training(Case):
    def test_a_run_learns_and_leaves_its_files(self):
        recipe = ["optimizer.lr=0.003", "train.grad_clip=1", "data={mean: [0.5, 0.5, 0.5], std: [0.2, 0.2, 0.2]}"]
        done = self.train("run", "train.max_steps=90", "parallel.tp_size=2", *recipe, ranks=2)
        steps, scores = (read_metrics(self.folder / "run", event) for event in ("step", "eval"))
        self.assertEqual([(step["step"], step["epoch"]) for step in steps], [(i + 1, i // 20 + 1) for i in range(90)])
        self.assertEqual(
            [(score["step"], score["total"]) for score in scores], [(step, 500) for step in (20, 40, 60, 80, 90)]
        )
        self.assertGreater(scores[-1]["accuracy"], 0.8)
        self.assertEqual(steps[0]["group_bytes"], {"tp": steps[0]["comm_bytes"]})
        self.assertEqual(done.stdout.count("mesh "), 1)
        self.assertNotIn("\x1b", done.stdout)
        header, _ = read_model(self.folder / "run")
        self.assertEqual(header["vit.embeddings.patch_embeddings.projection.weight"]["shape"], [24, 3, 8, 8])
        self.assertEqual(header["vit.encoder.layer.1.intermediate.dense.weight"]["shape"], [31, 24])

        self.vit_train("--config", "run/config.yaml", ranks=2, settings=["output.dir=again"])
        self.assertEqual(read_model(self.folder / "again"), read_model(self.folder / "run"))

    def test_a_model_passes_unchanged_through_other_layouts(self):
        self.train("0")
        layouts = [
            (8, "parallel={tp_mode: 3d, tp_size: 8}"),
            (6, "parallel={sharding_size: 3, sharding_stage: 3, sep_size: 2}"),
            (4, "parallel={tp_size: 2, sequence_parallel: true, pp_size: 2}"),
        ]
        for i, (ranks, layout) in enumerate(layouts):
            self.train(str(i + 1), layout, f"model.init_from={i}/model", "optimizer.lr=0", ranks=ranks)
            self.assertEqual(read_model(self.folder / str(i + 1)), read_model(self.folder / "0"))
            got, wanted = (read_metrics(self.folder / name, "eval")[0]["loss"] for name in (str(i + 1), "0"))
            self.assertLess(abs(got - wanted), 1e-5)
        done = self.train("wide", "model.init_from=0/model", "model.intermediate_size=32", ranks=2, status=2)
        self.assertIn("has shape [31], but the config makes it [32]", done.stderr)
        self.assertFalse((self.folder / "wide").exists())

    def test_measured_memory_falls_as_predicted(self):
        def mebibytes(name, ranks, layout):
            shape = "model={patch_size: 32, hidden_size: 768, intermediate_size: 3072}"
            text = self.train(name, shape, layout, "device=cpu", "train.max_steps=1", ranks=ranks).stdout
            return [float(re.search(words + r" ([\d.]+) MiB", text)[1]) for words in ("memory  ", "at most")]

        predicted_whole, measured_whole = mebibytes("whole", 1, "parallel.tp_size=1")
        for name, layout in [("zero", "{sharding_size: 4, sharding_stage: 3}"), ("2d", "{tp_mode: 2d, tp_size: 4}")]:
            predicted, measured = mebibytes(name, 4, "parallel=" + layout)
            self.assertLess(predicted, 0.4 * predicted_whole)
            self.assertGreater(measured_whole - measured, 0.85 * (predicted_whole - predicted), name)

    def test_a_loss_that_is_not_finite_stops_the_run(self):
        done = self.train("run", "optimizer.lr=1e30", "parallel.pp_size=2", "train.max_steps=9", ranks=2, status=1)
        self.assertEqual(len(re.findall(r"loss is not finite at step 2,", done.stderr)), 1, done.stderr)
        self.assertEqual(len(read_metrics(self.folder / "run", "step")), 1)
        self.assertFalse((self.folder / "run" / "model").exists())

    def test_bf16_without_its_instructions_is_right_and_says_so(self):
        self.train("fp32")
        done = self.train("bf16", "precision=bf16", "device=cpu", environment={"ONEDNN_MAX_CPU_ISA": "AVX2"})
        self.assertIn("no faster than fp32", done.stderr)
        got, wanted = (read_metrics(self.folder / name, "step")[-1]["loss"] for name in ("bf16", "fp32"))
        self.assertTrue(0 < abs(got - wanted) < 0.01, (got, wanted))

    def test_idle_cores_are_pointed_out(self):
        if len(os.sched_getaffinity(0)) < 2:
            self.skipTest("needs two CPUs")
        bound = command(1, [], [*TINY, "device=cpu", "output.dir=run"])
        bound[1:2] = ["--bind-to", "hwthread"]
        done = subprocess.run(bound, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, check=True)
        self.assertIn("--bind-to none", done.stderr)

    def test_openmp_binding_costs_no_threads(self):
        devices = [
            re.search("device .*", self.train(name, environment={"OMP_PROC_BIND": name}).stdout)[0]
            for name in ("true", "false")
        ]
        self.assertEqual(*devices)

    def test_a_terminal_gets_a_bar(self):
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        words = command(2, [], [*TINY, "output.dir=run"])
        subprocess.run(words, cwd=self.folder, env=ENVIRONMENT | {"TERM": "xterm"}, stdout=terminal, check=True)
        self.assertRegex(os.read(screen, 4096).decode(), r"\[#+ *\] epoch 1  step 1/2  loss .* images/s .* left")

    def test_verify_passes_and_writes_nothing(self):
        done = self.vit_train("verify", ranks=4, settings=[*TINY, "parallel.tp_mode=2d", "parallel.tp_size=4"])
        self.assertIn("this layout computes what one rank computes", done.stdout)
        self.assertEqual(os.listdir(self.folder), [])
