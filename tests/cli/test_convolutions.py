"""plan-conv, conv_strategy and the convolutional stem."""

import json
import subprocess
from pathlib import Path

from harness import ENVIRONMENT, MPIRUN, TINY, Case, command, read_metrics, read_model

STEM = "model.stem_channels=[4, 6]"


class PlanConv(Case):
    def costs(self, *words):
        listed = json.loads(self.vit_train("plan-conv", *words, "--json").stdout)["strategies"]
        return {strategy.pop("name"): strategy for strategy in listed}

    def test_costs_of_a_patch_embedding(self):
        costs = self.costs("--input", "64x3x32x32", "--weight", "256x3x4x4", "--stride", "4", "--mesh", "2x4")
        self.assertEqual(len(costs), 16)
        x, w, y = 4 * 64 * 3 * 32 * 32, 4 * 256 * 48, 4 * 64 * 256 * 64
        flops = 2 * 64 * 64 * 48 * 256
        for name, work, parameters, activations, sent in [
            ("RR = RR x RR", flops, w, x + y, 0),
            ("S01R = S01R x RR", flops / 8, w, (x + y) / 8, w * 7 / 4),
            ("S0S1 = S0R x RS1", flops / 8, w / 4, x / 2 + y / 8, w / 4 + x / 2 * 3 / 2),
            ("RS0 = RS1 x S1S0", flops / 6, w / 6, x / 3 + y / 2, y / 2 * 3 / 2 + x / 3),  # 3 channels on 4 ranks
        ]:
            wanted = {"forward_flops": work, "backward_flops": 2 * work, "parameter_bytes": parameters}
            self.assertEqual(costs[name], wanted | {"activation_bytes": activations, "comm_bytes": sent}, name)

    def test_one_and_three_dimensions(self):
        line = self.costs("--input", "2x4x10", "--weight", "6x4x3", "--stride", "2", "--padding", "1", "--mesh", "3")
        self.assertEqual(line["RS1 = RR x RS1"]["forward_flops"], 2 * (2 * 5) * (4 * 3) * 2)
        words = ["--input", "1x2x4x5x6", "--weight", "3x2x2x3x1", "--stride", "2x1x3", "--mesh", "1x1", "--bias"]
        volume = self.costs(*words)["RR = RR x RR"]
        self.assertEqual(volume["forward_flops"], 2 * (2 * 3 * 2) * (2 * 6) * 3)
        self.assertEqual(volume["parameter_bytes"], 4 * (12 + 1) * 3)
        self.assertEqual(self.vit_train("plan-conv", *words).stdout.count(" = "), 1 + 16)

    def test_bad_shapes_are_named(self):
        good = {"--input": "4x3x8x8", "--weight": "5x3x3x3", "--mesh": "2x2"}
        for flag, text in [
            *(("--input", text) for text in ["4x3", "4x3x8x", "4x0x8x8", "big", "1e6x1e6x1e6"]),
            *(("--weight", text) for text in ["5x2x3x3", "5x3x3", "5x3x9x3"]),
            ("--stride", "0"),
            ("--padding", "1x1x1"),
            ("--mesh", "2x2x2"),
        ]:
            words = [word for pair in (good | {flag: text}).items() for word in pair]
            self.assertIn(f"{flag} is '{text}'", self.vit_train("plan-conv", *words, status=2).stderr)


class Strategies(Case):
    def test_auto_prices_the_change_of_layout(self):
        def chosen(*settings):
            return self.vit_train("describe", settings=settings).stdout.split("convolutions ")[1].split("\n")[0]

        self.assertIn(chosen("parallel.tp_size=4"), ["S0R = S0R x RR", "RR = RR x RR"])
        self.assertEqual(chosen("parallel={tp_mode: 2d, tp_size: 4}"), "S0S1 = S0R x RS1")
        self.assertEqual(chosen("parallel={tp_size: 2, conv_strategy: rs1=rrxrs1}"), "RS1 = RR x RS1")

    def test_a_run_names_the_strategy_only_if_it_was_chosen_or_there_is_a_stem(self):
        settings = {"seed=1": False, "parallel.conv_strategy=rs1=rrxrs1": True, "model.stem_channels=[3]": True}
        for setting, shown in settings.items():
            done = self.train("run", "parallel.tp_size=2", setting, words=["--overwrite"], ranks=2)
            self.assertEqual("convolutions" in done.stdout, shown, setting)


class Stem(Case):
    def test_its_export_says_what_it_is_and_loads(self):
        self.assertIn("no Hugging Face equivalent", self.train("first", STEM, "parallel.tp_size=2", ranks=2).stdout)
        description = json.loads((self.folder / "first" / "model" / "config.json").read_text())
        self.assertNotEqual(description["model_type"], "vit")
        self.assertIn("no Hugging Face equivalent", description["note"])
        header, weights = read_model(self.folder / "first")
        self.assertEqual(header["vit.embeddings.stem.1.weight"]["shape"], [6, 4, 3, 3])
        self.assertEqual(header["vit.embeddings.patch_embeddings.projection.weight"]["shape"], [24, 6, 2, 2])

        settings = [TINY[0], "model.init_from=first/model", "optimizer.lr=0", "train.max_steps=1", "output.dir=again"]
        self.vit_train(settings=[*settings, "parallel={tp_mode: 2d, tp_size: 4}"], ranks=4)
        self.assertEqual(read_model(self.folder / "again")[1], weights)

    def test_it_resumes_with_another_strategy(self):
        self.train("whole", STEM, "train.max_steps=4")
        self.train("parts", STEM, "parallel={tp_size: 2, conv_strategy: RR = RS1 x S1R}", ranks=2)
        self.train("parts", STEM, "train.max_steps=4", "parallel={tp_size: 3, conv_strategy: RS1 = RR x RS1}", ranks=3)
        whole, parts = (read_metrics(self.folder / name, "step") for name in ("whole", "parts"))
        for wanted, got in zip(whole, parts, strict=True):
            self.assertLess(abs(got["loss"] - wanted["loss"]), 1e-4)


class Replicas(Case):
    def verify(self, first, second, *settings):
        """Each of two ranks has a variable of its own. `verify` requires that their copies of a weight are equal."""
        words = command(0, ["verify"], [*TINY, STEM, "device=cpu", "train.batch_size=16", *settings])
        line = [*MPIRUN, "--bind-to", "none", "-np", "1", "env", first, *words, ":", "-np", "1", "env", second, *words]
        return subprocess.run(line, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)

    def test_ranks_that_repeat_a_convolution_agree_on_unequal_threads(self):
        repeated = "parallel={tp_mode: 1d, tp_size: 2, conv_strategy: RR = RR x RR}"
        done = self.verify("OMP_NUM_THREADS=3", "OMP_NUM_THREADS=1", repeated)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_unlike_cpus_do_not_split_a_layer(self):
        differ = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        done = self.verify("ONEDNN_MAX_CPU_ISA=ALL", "ONEDNN_MAX_CPU_ISA=AVX2", "parallel={tp_mode: 1d, tp_size: 2}")
        self.assertEqual((done.returncode, "different instruction sets" in done.stderr), (2 * differ, differ))
