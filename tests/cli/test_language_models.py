"""GPT-2 and Llama from the command line: layouts, checkpoints, Hugging Face folders and refusals."""

import json
import math
import struct

from harness import Case, read_metrics, read_model

SIZES = "model={hidden_size: 24, num_attention_heads: 4, num_hidden_layers: 3, intermediate_size: 31, vocab_size: 101}"
FAMILIES = {
    "gpt2": ["model.type=gpt2"],
    "llama": ["model={type: llama, num_key_value_heads: 2, tie_word_embeddings: true, rope_factor: 4}"],
}
VAL_TOKENS = 5 * 9 + 4  # five whole windows and a short one


class LanguageModels(Case):
    def setUp(self):
        super().setUp()
        (self.folder / "data").mkdir()
        for name, count in [("train.bin", 400), ("val.bin", VAL_TOKENS)]:
            (self.folder / "data" / name).write_bytes(struct.pack(f"<{count}H", *(i * i % 101 for i in range(count))))

    def run_in(self, name, family, *settings, **options):
        data = ["data={path: data, sequence_length: 9}", "model.max_position_embeddings=12"]
        common = [SIZES, *FAMILIES[family], *data, "train={batch_size: 5, steps: 4}", f"output.dir={name}"]
        return self.vit_train(settings=[*common, *settings], **options)

    def assert_same_run(self, one, other):
        for event in ("step", "eval"):
            lines = [read_metrics(self.folder / name, event) for name in (one, other)]
            self.assertLessEqual(abs(lines[0][-1]["loss"] - lines[1][-1]["loss"]), 1e-5, lines)
            self.assertEqual(lines[0][-1]["step"], lines[1][-1]["step"])

    def test_a_checkpoint_resumes_on_ranks_that_divide_the_vocabulary_otherwise(self):
        for family in FAMILIES:
            self.run_in(f"{family}-one", family)
            self.run_in(family, family, "parallel.tp_size=2", "train.max_steps=2", ranks=2)
            self.run_in(family, family, "parallel.tp_size=3", "train.max_steps=3", ranks=3)
            self.run_in(family, family, "parallel={pp_size: 2, num_microbatches: 2}", ranks=2)
            self.assert_same_run(f"{family}-one", family)

    def test_the_loss_is_the_mean_over_all_targets(self):
        self.run_in("one", "llama", "train.eval_every_steps=3")
        self.run_in("many", "llama", "parallel={sep_size: 2, sep_mode: ring_attn, num_microbatches: 2}", ranks=4)
        self.assert_same_run("one", "many")
        scores = read_metrics(self.folder / "one", "eval")
        self.assertEqual([(line["step"], line["total"]) for line in scores], [(3, VAL_TOKENS - 1), (4, VAL_TOKENS - 1)])
        self.assertAlmostEqual(scores[-1]["perplexity"], math.exp(scores[-1]["loss"]))
        self.assertEqual({line["tokens"] for line in read_metrics(self.folder / "many", "step")}, {5 * 9})
        alone = json.loads(self.vit_train("eval", "--model", "one", "--json", settings=["train.batch_size=1"]).stdout)
        self.assertLessEqual(abs(alone["loss"] - scores[-1]["loss"]), 1e-5)

    def test_the_exported_model_is_the_trained_one(self):
        for family, tensor, shape in [
            ("gpt2", "transformer.h.0.attn.c_attn.weight", [24, 72]),
            ("llama", "model.layers.2.self_attn.k_proj.weight", [12, 24]),
        ]:
            self.run_in(family, family, "parallel={tp_mode: 2d, tp_size: 4}", ranks=4)
            tensors, _ = read_model(self.folder / family)
            self.assertEqual(tensors[tensor]["shape"], shape)
            self.assertNotIn("lm_head.weight", tensors)
            layout = ["parallel={pp_size: 3}"]
            score = json.loads(self.vit_train("eval", "--model", family, "--json", settings=layout, ranks=3).stdout)
            self.assertLessEqual(abs(score["loss"] - read_metrics(self.folder / family, "eval")[-1]["loss"]), 1e-5)

    def test_a_folder_of_another_computation_is_refused_by_name(self):
        for family, changes in {
            "gpt2": [{"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}, {"model_type": "bert"}],
            "llama": [{"rope_scaling": {"rope_type": "yarn"}}, {"partial_rotary_factor": 0.5}, {"hidden_act": "gelu"}],
        }.items():
            self.run_in(family, family)
            path = self.folder / family / "model" / "config.json"
            config = json.loads(path.read_text())
            for change in changes:
                path.write_text(json.dumps(config | change))
                errors = self.vit_train("eval", "--model", family, status=2).stderr
                self.assertIn("yarn" if "rope_scaling" in change else next(iter(change)), errors)

    def test_impossible_configs_are_refused(self):
        for settings, message in [
            (["model={type: llama, num_key_value_heads: 3}"], "must divide the number of heads"),
            (["model={type: llama, head_dim: 7}"], "turns them in pairs"),
            (["model={type: llama, hidden_dropout_prob: 0.1}"], "model.type is llama"),
            (["model={type: gpt2, num_key_value_heads: 2}"], "which is a key of llama"),
            (["model={type: gpt2, patch_size: 8}"], "which is a key of vit"),
            (["model.type=gpt2", "data.augment=[flip]"], "must be empty"),
            (["model.type=gpt2", "data.sequence_length=2000"], "model.max_position_embeddings is 1024"),
            (["model={type: llama, vocab_size: 9, pad_token_id: 9}"], "model.pad_token_id is 9"),
            (["schedule={name: cosine, min_lr: 1}"], "too large when optimizer.lr"),
            (["schedule={name: linear, warmup_steps: 9, decay_steps: 9}"], "too large when schedule.decay_steps"),
            (["model.vocab_size=10"], "model.type is vit"),
        ]:
            self.assertIn(message, self.vit_train("describe", settings=settings, status=2).stderr)

    def test_a_saved_config_continues_its_run_and_predict_is_refused(self):
        self.run_in("run", "gpt2", "train.max_steps=2")
        done = self.vit_train("--config", "run/config.yaml", settings=["train.max_steps=null"])
        self.assertIn("resume   after step 2", done.stdout)
        self.assertRegex(done.stdout, r"perplexity [\d.]+  \d+ tokens/s")
        self.assertIn("predict labels images", self.vit_train("predict", "--model", "run", "a.png", status=2).stderr)

    def test_a_prediction_takes_the_vocabulary_from_the_data_or_warns(self):
        settings = ["model.type=gpt2", "data={path: data, sequence_length: 9}", "train.batch_size=5"]
        self.assertIn("vocabulary of 101\n", self.vit_train("describe", settings=settings).stdout)
        for command in ("describe", "plan"):
            errors = self.vit_train(command, settings=[*settings, "data.path=nowhere"]).stderr
            self.assertIn("a vocabulary of 256 is assumed", errors)

    def test_what_would_change_a_trained_model_is_named(self):
        self.run_in("run", "llama", "model.tie_word_embeddings=false")
        done = self.vit_train("eval", "--model", "run", settings=["model.tie_word_embeddings=true"], status=2)
        self.assertIn("would discard the trained head", done.stderr)
        (self.folder / "other.yaml").write_text("model: {rope_theta: 2}")
        done = self.vit_train("eval", "--model", "run", "--config", "other.yaml", status=2)
        self.assertIn("but model.rope_theta is 10000", done.stderr)
        for folder, token in [("data", "a"), ("run/model", "b")]:
            (self.folder / folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {token: 0}}}))
        self.assertIn("number their tokens differently", self.vit_train("eval", "--model", "run", status=2).stderr)

    def test_a_broken_side_file_is_found_before_the_first_step(self):
        self.run_in("first", "gpt2")
        (self.folder / "first/model/generation_config.json").write_text('{"a": 1,}')
        done = self.run_in("second", "gpt2", "model.init_from=first", status=2)
        self.assertIn("generation_config.json", done.stderr)
        self.assertFalse((self.folder / "second").exists())

    def test_eval_holds_out_what_the_run_did(self):
        self.run_in("run", "gpt2", "data={path: data/train.bin, val_fraction: 0.05}")
        done = self.vit_train("eval", "--model", "run", "--json", settings=["data.path=data/train.bin"])
        self.assertEqual(json.loads(done.stdout)["total"], 19)

    def test_verify(self):
        settings = [SIZES, *FAMILIES["llama"], "data={source: generated, sequence_length: 9}", "train.batch_size=5"]
        done = self.vit_train("verify", settings=[*settings, "parallel={pp_size: 2, tp_size: 2}"], ranks=4)
        self.assertIn("computes what one rank computes", done.stdout)
