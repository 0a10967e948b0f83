"""The manual and the schema say what the code's table of keys says, and that is what the trainer accepts."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys

from harness import BINARY, ROOT, Case


class Reference(Case):
    def check(self, root):
        script = ROOT / "scripts/dev/config_reference.py"
        words = [sys.executable, script, "--check", "--binary", BINARY, "--root", root]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    def test_the_manual_and_the_schema_are_up_to_date(self):
        done = self.check(ROOT)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_drift_is_noticed(self):
        for folder in ("docs", "configs"):
            shutil.copytree(ROOT / folder, self.folder / folder)
        for name, old, new, message in [
            ("docs/config.md", "`1234`", "`1235`", "docs/config.md does not match"),
            ("docs/config.md", "| boolean |", "| integer |", "docs/config.md does not match"),
            ("docs/config.md", r"\| `seed` .*\n", "", "no row for seed"),
            ("docs/config.md", "`seed`", "`seeds`", "seeds, which is no key"),
            ("configs/schema.json", '"gpipe",', "", "schema.json does not match"),
        ]:
            text = (ROOT / name).read_text()
            (self.folder / name).write_text(re.sub(old if "\\" in old else re.escape(old), new, text))
            self.assertIn(message, self.check(self.folder).stderr)
            (self.folder / name).write_text(text)

    def test_a_number_past_a_bound_is_refused(self):
        tried = 0
        for name, key in json.loads(self.vit_train("keys").stdout).items():
            schema = key["schema"].get("anyOf", [key["schema"]])[0]
            for bound, past in [("minimum", -1), ("maximum", 1), ("exclusiveMinimum", 0), ("exclusiveMaximum", 0)]:
                if bound in schema:
                    done = self.vit_train("describe", settings=[f"{name}={schema[bound] + past}"], status=2)
                    self.assertIn(f"{name} must be a", done.stderr)
                    tried += 1
        self.assertGreater(tried, 50)

    def test_a_validator_takes_the_ready_configs_and_no_mistakes(self):
        if not all(map(importlib.util.find_spec, ("jsonschema", "yaml"))):
            self.skipTest("needs pip install jsonschema pyyaml")
        import jsonschema
        import yaml

        schema = json.loads((ROOT / "configs/schema.json").read_text())
        jsonschema.Draft7Validator.check_schema(schema)
        validator = jsonschema.Draft7Validator(schema)
        self.train("run")
        for path in [*ROOT.glob("configs/**/*.yaml"), self.folder / "run/config.yaml"]:
            validator.validate(yaml.safe_load(path.read_text()))
        for text in ("trian: {}", "train: {epochs: 0}", "device: gpu", "data: {mean: [1]}", "seed: null"):
            self.assertFalse(validator.is_valid(yaml.safe_load(text)), text)
