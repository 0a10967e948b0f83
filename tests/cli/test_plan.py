"""`plan`, `measure` and `tp_mode: auto`."""

import json
import re
import resource

from harness import ROOT, TINY, Case, read_metrics

VIT_22B = [
    "precision=bf16",
    "model={image_size: 224, patch_size: 14, hidden_size: 6144, num_hidden_layers: 48, num_attention_heads: 48}",
    "model={intermediate_size: 24576, num_labels: 1000}",
    "parallel.machine=h100",
]
LLAMA_70B = [
    "precision=bf16",
    "model={type: llama, hidden_size: 8192, num_hidden_layers: 80, num_attention_heads: 64, num_key_value_heads: 8}",
    "model={intermediate_size: 28672, vocab_size: 128256, max_position_embeddings: 8192}",
    "parallel.machine=h100",
]
TINY_LLAMA = [
    "model={type: llama, hidden_size: 24, num_hidden_layers: 3, num_attention_heads: 6, num_key_value_heads: 3}",
    "model={intermediate_size: 37, vocab_size: 499, max_position_embeddings: 13, tie_word_embeddings: true}",
    "data.source=generated",
    "train={batch_size: 7, max_steps: 2}",
    "precision=fp32",
]


class Plan(Case):
    def plan(self, ranks, *settings, flags=()):
        return json.loads(self.vit_train("plan", "--json", "--ranks", ranks, *flags, settings=settings).stdout)

    def describe(self, ranks, *settings):
        return json.loads(self.vit_train("describe", "--json", "--ranks", ranks, settings=settings).stdout)

    def test_the_printed_block_runs_and_sends_what_was_predicted(self):
        job = [*TINY, "parallel={machine: l40s, tp_size: 3}", "train.batch_size=7", "precision=fp32"]
        layouts = self.plan(6, *job)["layouts"]
        times = [layout["step_seconds"] for layout in layouts]
        self.assertEqual(times, sorted(times))
        self.assertEqual({layout["parallel"]["tp_size"] for layout in layouts}, {3})
        self.assertGreater(len({layout["parallel"]["tp_mode"] for layout in layouts}), 2)

        text = self.vit_train("plan", "--ranks", 6, settings=job).stdout
        self.assertIn(layouts[0]["bound"], text)
        (self.folder / "best.yaml").write_text(text[text.index("parallel:\n") :])
        self.vit_train("--config", "best.yaml", ranks=6, settings=[*TINY, "train.batch_size=7"])
        self.assertEqual(read_metrics(self.folder / "runs/best", "step")[0]["comm_bytes"], layouts[0]["comm_bytes"])

        # A block that is given by --set leaves one layout, and one in a file leaves them all.
        last = layouts[-1]
        self.assertEqual(self.plan(6, *job, f"parallel={json.dumps(last['parallel'])}")["layouts"], [last])
        free = self.vit_train("plan", "--json", "--ranks", 4, "--config", "best.yaml", settings=TINY).stdout
        self.assertGreater(len(json.loads(free)["layouts"]), 5)

    def test_22_billion_parameters_on_4096_ranks(self):
        answer = self.plan(4096, *VIT_22B, "train.batch_size=4096")
        self.assertTrue(answer["layouts"][0]["all_ranks"])
        self.assertEqual({layout["parallel"]["tp_mode"] for layout in answer["layouts"]}, {"1d", "2d", "2.5d", "3d"})
        for layout in answer["layouts"]:
            self.assertEqual(sum(layout["bytes"].values()), layout["peak_bytes"])
            self.assertLessEqual(layout["peak_bytes"], answer["memory_bytes"])

    def test_a_llama_sends_what_was_predicted(self):
        for name, block in [("grid", "tp_mode: 2d, tp_size: 4"), ("stages", "pp_size: 2, sep_size: 2")]:
            best = self.plan(4, *TINY_LLAMA, f"parallel={{machine: l40s, {block}}}")["layouts"][0]
            layout = f"parallel={json.dumps(best['parallel'])}"
            self.vit_train(ranks=4, settings=[*TINY_LLAMA, layout, f"output.dir={name}"])
            self.assertEqual(read_metrics(self.folder / name, "step")[0]["comm_bytes"], best["comm_bytes"])

    def test_a_language_model_is_planned_in_its_own_words(self):
        settings = ["model={type: gpt2, vocab_size: 256}", "train.batch_size=4"]
        text = self.vit_train("plan", "--ranks", 2, settings=settings).stdout
        self.assertIn("1024 tokens, 4 sequences in a batch", text)
        self.assertIn("976,563 sequences, which hold a billion tokens", text)
        self.assertNotIn("image", text)
        self.assertEqual(self.plan(2, *TINY_LLAMA, flags=["--train-samples", 70])["train_samples"], 70)

    def test_llama_70b_on_512_ranks_takes_seconds(self):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        answer = self.plan(512, *LLAMA_70B, "train.batch_size=512")
        # Time on a core does not depend on what else the host is running. The bound leaves room for sanitizers.
        self.assertLess(resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before, 30)
        self.assertEqual({layout["parallel"]["tp_mode"] for layout in answer["layouts"]}, {"1d", "2d", "2.5d", "3d"})
        for layout in answer["layouts"]:
            self.assertLessEqual(layout["peak_bytes"], answer["memory_bytes"])

        # The best is no slower than the customary layout: 1D within a host, and stages across.
        usual = "parallel={tp_mode: 1d, tp_size: 8, sequence_parallel: true, pp_size: 4, sharding_size: 16}"
        fixed = self.plan(512, *LLAMA_70B, "train.batch_size=512", usual)["layouts"][0]
        self.assertLessEqual(answer["layouts"][0]["step_seconds"], fixed["step_seconds"])

    def test_muon_costs_time_and_adds_no_model_flops(self):
        job = [*TINY, "parallel={machine: h100, num_microbatches: 1, recompute: false}"]
        adamw, muon = (self.plan(1, *job, f"optimizer.name={name}")["layouts"][0] for name in ("adamw", "muon"))
        self.assertGreater(muon["step_seconds"], adamw["step_seconds"])
        self.assertAlmostEqual(
            muon["share_of_peak"] / adamw["share_of_peak"], adamw["step_seconds"] / muon["step_seconds"]
        )

    def test_speed_is_given_in_samples_peak_and_epochs(self):
        job = ["parallel={machine: h100, recompute: false}", "precision=bf16", "train.batch_size=300"]
        one = self.plan(1, *job)["layouts"][0]
        answer = self.plan(4, *job, flags=["--train-samples", 3_000_299])
        self.assertEqual(answer["train_samples"], 3_000_299)
        for layout in [*answer["layouts"], self.plan(4, *job, "parallel.recompute=true")["layouts"][0]]:
            seconds = layout["step_seconds"]
            self.assertAlmostEqual(layout["samples_per_second"] * seconds, 300)
            self.assertAlmostEqual(layout["share_of_peak"] * 4 * 989e12 * seconds / one["flops"], 1)
        self.assertAlmostEqual(answer["layouts"][0]["epoch_seconds"] / answer["layouts"][0]["step_seconds"], 10_000)
        self.assertAlmostEqual(one["epoch_seconds"] / one["step_seconds"], 166)
        self.assertEqual(self.plan(1, "data={source: generated, max_train_images: 700}")["train_samples"], 700)
        text = self.vit_train("plan", "--ranks", 1, settings=job).stdout
        self.assertRegex(text, rf"as in CIFAR-10[\s\S]* {round(one['samples_per_second']):,} +\d+% ")

    def test_ranks_per_host_replaces_the_machines(self):
        job = ["parallel={machine: a100_40gb, tp_mode: 1d, tp_size: 8}"]
        eight, two = self.plan(8, *job), self.plan(8, *job, flags=["--ranks-per-host", 2])
        self.assertEqual(
            [(x["ranks_per_host"], x["memory_bytes"]) for x in (eight, two)], [(8, 36 << 30), (2, 36 << 30)]
        )
        self.assertGreater(two["layouts"][0]["step_seconds"], eight["layouts"][0]["step_seconds"])
        on_cpus = self.plan(8, *TINY, "parallel.machine=cpu", flags=["--ranks-per-host", 4])
        self.assertAlmostEqual(on_cpus["memory_bytes"] / 2**30, 3.9 * 64 / 4)
        self.assertIn("--ranks-per-host", self.vit_train("plan", "--ranks-per-host", 0, status=2).stderr)

    def test_warns_of_ranks_without_a_sample(self):
        for block, batch, unused in [
            ("dp_size: 8", 5, 3),
            ("dp_size: 8", 8, 0),
            ("dp_size: 2, tp_mode: 2d, tp_grid: [2, 2], num_microbatches: 1", 3, 2),
            ("tp_mode: 1d, tp_size: 8", 1, 0),
        ]:
            job = [*TINY, f"parallel={{machine: a100, {block}}}", f"train.batch_size={batch}"]
            self.assertEqual(self.plan(8, *job)["layouts"][0]["ranks_without_samples"], unused)
            text = self.vit_train("plan", "--ranks", 8, settings=job).stdout
            self.assertEqual(f"{unused} of 8 ranks get no sample" in text, unused > 0)

    def test_equal_layouts_are_listed_once_under_their_plain_name(self):
        def grids(*settings):
            layouts = self.plan(2, "parallel.machine=a100", *settings)["layouts"]
            return {(x["parallel"]["tp_mode"], *x["parallel"]["tp_grid"]): x["name"] for x in layouts}

        self.assertEqual(set(grids()), {("1d", 1), ("1d", 2), ("2d", 1, 2), ("3d", 2, 1, 1), ("3d", 1, 2, 1)})
        forced = grids("parallel.tp_size=2")
        (zero,) = {("2d", 2, 1), ("3d", 1, 1, 2)} & set(forced)
        self.assertRegex(forced[zero], r"^sharding 2 stage 3 \(spelled [23]d ")

    def test_gathered_operands_are_kept_only_where_they_fit(self):
        layout = "parallel={tp_mode: 2d, tp_grid: [2, 4], num_microbatches: 2, recompute: false}"
        job = [*VIT_22B, "model.num_hidden_layers=8", "train.batch_size=32", layout]
        best, lean = (self.plan(8, *job, *more)["layouts"][0] for more in ([], ["parallel.keep_gathered=none"]))
        self.assertEqual([x["parallel"]["keep_gathered"] for x in (best, lean)], ["all", "none"])
        self.assertLess(best["comm_bytes"], lean["comm_bytes"])
        tight = f"memory_gib: {1.01 * lean['peak_bytes'] / 2**30}"
        (self.folder / "tight.yaml").write_text(
            re.sub("memory_gib: .*", tight, (ROOT / "machines/h100.yaml").read_text())
        )
        fitting = self.plan(8, *job, "parallel.machine=tight.yaml")["layouts"][0]
        self.assertEqual(fitting["parallel"]["keep_gathered"], "none")

    def test_says_how_many_ranks_would_fit(self):
        job = [*VIT_22B, "train.batch_size=8"]
        answer = self.plan(2, *job)
        self.assertEqual((answer["layouts"], answer["ranks_needed"]), ([], 6))  # 392 GB of state, and 80.5 a rank
        self.assertTrue(self.plan(6, *job)["layouts"])
        self.assertIn("would fit on 6 ranks", self.vit_train("plan", "--ranks", 4, settings=job).stdout)

    def test_bad_input_is_named(self):
        shipped = (ROOT / "machines/a100.yaml").read_text()
        for text, words in [
            (shipped.replace("memory_gib: 76", "memory_gib: -1"), "memory_gib must be"),
            (shipped.replace("operation_us", "operation_ms"), "no key operation_ms, and operation_us is missing"),
            (shipped + "colour: red\n", "has no key colour"),
            (shipped.replace("[64, 256", "[256, 64"), "ascending"),
            (shipped.replace("[64, 256", "[256"), "product_gflops.fp32 must be a list of 4"),
        ]:
            (self.folder / "m.yaml").write_text(text)
            errors = self.vit_train("plan", "--ranks", 2, settings=["parallel.machine=m.yaml"], status=2).stderr
            self.assertIn("m.yaml", errors)
            self.assertIn(words, errors)
        for setting, words in [
            ("parallel.machine=h10", "h100, h200"),
            ("parallel.tp_size=3", "no layout on 4 ranks in which parallel.tp_size is 3"),
            ("parallel={tp_mode: 2d, sequence_parallel: true}", "parallel.sequence_parallel"),
            ("parallel={tp_size: 2, tp_grid: [2, 2]}", "which cannot be when parallel.tp_size is 2"),
        ]:
            self.assertIn(words, self.vit_train("plan", "--ranks", 4, settings=[setting], status=2).stderr)

    def test_sequence_parallel_stays_fixed(self):
        layouts = self.plan(4, *TINY, "parallel.sequence_parallel=true")["layouts"]
        self.assertEqual(
            {(x["parallel"]["tp_mode"], x["parallel"]["sequence_parallel"]) for x in layouts}, {("1d", True)}
        )

    def test_auto_says_when_nothing_fits(self):
        done = self.vit_train("describe", settings=[*VIT_22B, "parallel={tp_mode: auto, tp_size: 2}"])
        self.assertIn("no tensor mode is predicted to fit", done.stderr)

    def test_every_shipped_machine_loads(self):
        for path in (ROOT / "machines").glob("*.yaml"):
            by_name, by_path = (self.plan(2, *TINY, f"parallel.machine={name}") for name in (path.stem, path))
            self.assertEqual(by_name["layouts"][0]["step_seconds"], by_path["layouts"][0]["step_seconds"])

    def test_a_measured_machine_can_be_planned_for(self):
        text = self.vit_train("measure", ranks=2, settings=["device=cpu"]).stdout
        self.assertIn("ranks_per_host: 2\n", text)
        self.assertNotIn("within a host are assumed", text)
        (self.folder / "here.yaml").write_text(text)
        seconds = self.plan(2, "parallel.machine=here.yaml")["layouts"][0]["step_seconds"]
        self.assertTrue(0.02 < seconds < 100, text)  # for 115 GFLOP

    def test_auto_follows_the_job(self):
        # Few samples favour keeping the weights where they are, and many favour keeping the activations.
        for batch, modes in [(1, {"1d"}), (4096, {"2d", "2.5d", "3d"})]:
            job = [*VIT_22B, f"train.batch_size={batch}", "model.num_hidden_layers=2"]
            self.assertIn(self.describe(8, *job, "parallel={tp_mode: auto, tp_size: 8}")["tp_mode"], modes)
        self.assertEqual(self.describe(4, "parallel={tp_mode: auto, tp_size: 4, tp_grid: [2, 2]}")["tp_mode"], "2d")
        done = self.vit_train("describe", "--ranks", 6, settings=["parallel={tp_mode: auto, tp_size: 4}"], status=2)
        self.assertIn("multiple of 4", done.stderr)

    def test_auto_trains_and_resumes(self):
        auto = "parallel={tp_mode: auto, tp_size: 4, machine: cpu}"
        self.train("one", "train.max_steps=4")
        self.train("run", auto, ranks=4)
        self.assertIn(
            f"tp_mode: {self.describe(4, *TINY, auto)['tp_mode']}\n", (self.folder / "run/config.yaml").read_text()
        )
        self.train("run", auto, "parallel.tp_size=2", "train.max_steps=4", ranks=2)
        runs = [read_metrics(self.folder / name, "step") for name in ("one", "run")]
        for wanted, step in zip(*runs, strict=True):
            self.assertAlmostEqual(step["loss"], wanted["loss"], delta=1e-4)
