"""Mixtures of experts, and the other families that vary Llama, from the command line."""

import json
import shutil

from harness import ROOT, Case, read_metrics
from test_chats import FIXTURES, read_tensors

JOB = ["data={source: generated, sequence_length: 9}", "train={batch_size: 5, steps: 4}"]
SIZES = "model={type: mixtral, hidden_size: 12, num_attention_heads: 2, num_hidden_layers: 2, intermediate_size: 7}"


class Experts(Case):
    def run_in(self, name, *settings, **options):
        model = [SIZES, "model={num_experts: 5, router_aux_loss_coef: 0.5, vocab_size: 23, initializer_range: 0.2}"]
        return self.vit_train(settings=[*model, *JOB, f"output.dir={name}", *settings], **options)

    def test_a_run_with_muon_resumes_on_other_layouts_with_its_balance(self):
        muon = "optimizer={name: muon, lr: 0.01, eps: 0.001}"
        out = self.run_in("one", muon).stdout
        self.assertIn("4,404 parameters (2,892 active)", out)
        self.run_in("many", muon, "train.max_steps=1", "parallel={ep_size: 2, tp_mode: 2d, tp_size: 4}", ranks=8)
        self.run_in("many", muon, "train.max_steps=2", "parallel={ep_size: 6, sharding_size: 2}", ranks=6)
        self.run_in("many", muon, "parallel={ep_size: 2, pp_size: 2, sharding_size: 4, sharding_stage: 3}", ranks=8)
        ones, manys = (read_metrics(self.folder / name, "step") for name in ("one", "many"))
        for one, many in zip(ones, manys, strict=True):
            self.assertEqual(one["expert_load"], many["expert_load"])
            for field in ("loss", "grad_norm", "balancing_loss"):
                self.assertAlmostEqual(one[field], many[field], delta=2e-5)
        self.assertEqual(ones[0]["balancing_loss"], 0)
        self.assertGreater(ones[1]["balancing_loss"], 0)
        self.assertIn(b"expert_load/layer_1/least", next(self.folder.glob("many/events.*")).read_bytes())
        self.vit_train("report", "many", "--output", "page.html")
        self.assertIn("Balancing loss", (self.folder / "page.html").read_text())

    def test_an_even_load_is_one(self):
        self.run_in("run", "model={num_experts: 2, router_aux_loss_coef: 0.25}")
        step = read_metrics(self.folder / "run", "step")[-1]
        self.assertAlmostEqual(step["balancing_loss"], 0.25 * 2, delta=1e-6)
        for load in step["expert_load"].values():
            self.assertAlmostEqual(load["least"], 1, delta=1e-6)
            self.assertAlmostEqual(load["most"], 1, delta=1e-6)

    def test_a_rank_holds_its_share_of_the_experts(self):
        settings = [SIZES, *JOB, "model={vocab_size: 23, num_experts: 6}", "parallel.ep_size=4"]
        answer = json.loads(self.vit_train("describe", "--json", settings=settings).stdout)
        shapes = [
            [p["local_shape"] for p in rank["parameters"] if "down_proj" in p["name"]] for rank in answer["ranks"]
        ]
        self.assertEqual(shapes, [[[12 * count, 7]] * 2 for count in (2, 2, 1, 1)])
        self.assertIn("must divide the replicas", self.run_in("run", "parallel.ep_size=2", ranks=3, status=2).stderr)
        self.assertIn("a key of mixtral", self.train("run", "parallel.ep_size=2", ranks=2, status=2).stderr)

    def test_the_planner_splits_experts_that_would_not_fit(self):
        recipe = ROOT / "configs/recipes/llama3_8b_lora.yaml"
        settings = ["model={type: mixtral, vocab_size: 32000}", "lora.r=null", "train.batch_size=64"]
        done = self.vit_train("plan", "--config", recipe, "--ranks", 32, "--json", settings=settings)
        self.assertGreater(max(one["parallel"].get("ep_size", 1) for one in json.loads(done.stdout)["layouts"]), 1)


class Folders(Case):
    def test_an_export_is_the_model_that_was_read(self):
        for name in ("qwen2", "qwen3", "mistral", "mixtral", "qwen3_moe"):
            self.vit_train("export", "--model", FIXTURES / name, "--output", name)
            scores = [
                self.vit_train("eval", "--model", one, "--json", settings=JOB[:1]) for one in (FIXTURES / name, name)
            ]
            self.assertEqual(*(json.loads(score.stdout)["loss"] for score in scores))
            wanted = read_tensors(FIXTURES / name / "gradients/model.safetensors")
            self.assertEqual(read_tensors(self.folder / name / "model.safetensors").keys(), wanted.keys())

    def test_a_field_that_would_change_the_result_is_refused_by_name(self):
        shutil.copytree(FIXTURES / "mixtral", self.folder / "model")
        path = self.folder / "model/config.json"
        plain = json.loads(path.read_text())
        for field, value, cause in [
            ("router_jitter_noise", 0.1, "router_jitter_noise"),
            ("quantization_config", {"bits": 4}, "quantization_config"),
            ("layer_types", ["chunked_attention"] * 2, "layer_types"),
            ("rope_parameters", {"rope_type": "dynamic", "factor": 2}, "rope_type"),
            ("rope_parameters", {"mrope_section": [1, 1, 2]}, "mrope_section"),
        ]:
            path.write_text(json.dumps(plain | {field: value}))
            self.assertIn(cause, self.vit_train("eval", "--model", "model", settings=JOB[:1], status=2).stderr)
