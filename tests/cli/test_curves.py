"""Each ready config against its recorded losses. VIT_RECORD=1 records them again, on one rank."""

import json
import os

from harness import ROOT, Case, read_metrics

SETTINGS = ["data.source=generated", "train.max_steps=10", "output.dir=run"]
ONE_RANK = (
    "parallel={tp_size: 1, tp_depth: null, pp_size: 1, virtual_pp_size: 1, dp_size: 1, sharding_size: 1, sep_size: 1}"
)
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 2e-2}


class Curve(Case):
    def test_losses(self):
        name = os.environ["VIT_CONFIG"]
        config, record = ROOT / "configs" / f"{name}.yaml", ROOT / "tests" / "curves" / f"{name}.json"
        recording = os.environ.get("VIT_RECORD") == "1"
        # Only the training losses are compared, and evaluating every image would take most of the time.
        settings = SETTINGS if name.startswith("llama") else [*SETTINGS, "data.max_test_images=16"]
        ranks = len(json.loads(self.vit_train("describe", "--config", config, "--json").stdout)["ranks"])
        self.assertIn(f"mpirun -np {ranks} ", config.read_text())
        if recording:
            self.vit_train("--config", config, settings=[*settings, ONE_RANK])
        else:
            self.vit_train("--config", config, ranks=ranks, settings=settings)
        losses = [step["loss"] for step in read_metrics(self.folder / "run", "step")]
        if recording:
            record.write_text(json.dumps([round(loss, 7) for loss in losses]) + "\n")

        precision = (self.folder / "run" / "config.yaml").read_text().split("precision: ")[1][:4]
        self.assertEqual(len(losses), 10)
        for got, wanted in zip(losses, json.loads(record.read_text()), strict=True):
            self.assertLessEqual(abs(got - wanted), TOLERANCE[precision], losses)
