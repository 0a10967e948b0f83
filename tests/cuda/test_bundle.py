"""Packs the bundle around the emulated programs, and runs each of its checks as a GPU machine would."""

import json
import os
import re
import subprocess
import tempfile
import unittest
import venv
from collections import Counter
from pathlib import Path

from gpu_case import IMAGE_BYTES
from harness import BINARY, ENVIRONMENT, ROOT

# It takes the options that compute-sanitizer has, and runs the program without watching it.
SANITIZER = """#!/bin/sh
while :; do
  case $1 in
    --target-processes=all | --error-exitcode=1 | --tool=memcheck | --tool=racecheck) shift ;;
    --report-api-errors=no | --kernel-name=kns=*) shift ;;
    -*) echo "unknown option $1" >&2 && exit 255 ;;
    *) exec "$@" ;;
  esac
done
"""


class Bundle(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        for program in ("vit_train", "vit_tests"):
            (cls.folder / program).symlink_to(BINARY.with_name(f"{program}_emulated"))
        subprocess.run([ROOT / "scripts/bundle/pack.sh", cls.folder], check=True)
        subprocess.run(["tar", "-xf", "vit_train_bundle.tar.gz"], cwd=cls.folder, check=True)
        # A Python without PyTorch, which could not use the emulated GPU.
        venv.create(cls.folder, symlinks=True)
        (cls.folder / "bin/compute-sanitizer").write_text(SANITIZER)
        (cls.folder / "bin/compute-sanitizer").chmod(0o755)

    def check(self, *words, status=0, **machine):
        variables = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(("VIT_", "PYTHONPATH"))}
        variables |= {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "EMULATED_GPUS": "1"} | machine
        words = [self.folder / "bin/python3", "vit_train_bundle/check_gpu.py", *words]
        done = subprocess.run(words, cwd=self.folder, env=variables, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def results(self, output):
        return dict(re.findall(r"^(\S.*): (passed|FAILED|not run|out of time), in", output, re.MULTILINE))

    def names(self, part):
        return re.findall(f"^{part}: (.*): ", self.check(part, "--list"), re.MULTILINE)

    def test_correctness_nccl_and_sanitizers(self):
        for part in ("correctness", "nccl", "sanitizers"):
            output = self.check(part, "--minutes=30")
            self.assertEqual(self.results(output), dict.fromkeys(self.names(part), "passed"))
            self.assertEqual(
                (self.folder / f"gpu_report_{part}.md").read_text().count("| passed |"), len(self.names(part))
            )

    def test_language_models(self):
        self.assertEqual(set(self.results(self.check("language", "--only=CPU", "--minutes=30")).values()), {"passed"})
        output = self.check("language", "--only=GPT-2 beside", status=1, EMULATED_DRY="1", EMULATED_MIB="32768")
        self.assertRegex(output, r"Tokens/s[\s\S]*\| vit_train \| [\d,.]+ \|[\s\S]*has no PyTorch")

    def test_speed_as_far_as_it_goes_without_pytorch(self):
        """The emulator cannot compute ViT-B, so it only checks each call."""
        output = self.check("speed", "compiled", status=1, EMULATED_DRY="1", EMULATED_MIB="32768")
        races = [name for part in ("speed", "compiled") for name in self.names(part) if "PyTorch" in name]
        self.assertEqual(
            self.results(output), {"Routes and bytes at full size": "passed"} | dict.fromkeys(races, "not run")
        )
        self.assertEqual(len(re.findall(r"\| vit_train \| [\d,.]+ \|", output)), len(races))
        self.assertEqual(output.count("has no PyTorch"), len(races))
        self.assertIn("bytes for each stream element", output)

    def test_accuracy(self):
        (self.folder / "cifar").mkdir()
        for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
            records = (bytes([label, *[250 * label] * IMAGE_BYTES]) for label in (0, 1))
            (self.folder / "cifar" / f"{name}.bin").write_bytes(b"".join(records))
        model = "model={patch_size: 16, hidden_size: 16, num_attention_heads: 2, num_hidden_layers: 1}"
        words = ["accuracy", "--cifar=cifar", f"--set={model}", "--set=train.batch_size=5"]
        output = self.check(*words, "--recipe=quick_plain")
        self.assertIn("10 of the recipe's 10 epochs", output)
        last = json.loads((self.folder / "quick_plain_10_epochs/metrics.jsonl").read_text().splitlines()[-1])
        self.assertIn(f"{50 * last['correct']:.2f}% of 2 test images after step 20", output)
        self.assertIn("after step 6", self.check(*words, "--epochs=3"))
        self.assertIn("needs --cifar", self.check("accuracy", status=2))

    def test_a_library_that_refuses_fails_the_check_and_says_why(self):
        output = self.check("--only=Routes", status=1, EMULATED_REFUSES="cudnn_plans")
        self.assertIn("because cuDNN has no kernel for it", output)

    def test_each_part_fits_a_command_of_ten_minutes(self):
        limits = Counter()
        listing = self.check("correctness", "nccl", "sanitizers", "speed", "compiled", "language", "accuracy", "--list")
        for part, seconds in re.findall(r"^(\w+): .*: (\d+) s", listing, re.MULTILINE):
            limits[part] += int(seconds)
        self.assertEqual(len(limits), 7)
        self.assertLessEqual(max(limits.values()), 510)
        self.assertIn("out of time", self.check("--only=Kernels", "--minutes=0.001", status=1))


if __name__ == "__main__":
    unittest.main()
