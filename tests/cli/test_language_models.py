"""GPT-2 and Llama from the command line: layouts, checkpoints, Hugging Face folders and refusals."""

import json
import math
import struct
from array import array

from harness import Case, read_metrics, read_model

SIZES = "model={hidden_size: 24, num_attention_heads: 4, num_hidden_layers: 3, intermediate_size: 31, vocab_size: 101}"
FAMILIES = {
    "gpt2": ["model.type=gpt2"],
    "llama": ["model={type: llama, num_key_value_heads: 2, tie_word_embeddings: true, rope_factor: 4}"],
}
VAL_TOKENS = 5 * 9 + 4  # five whole windows and a short one


def read_tensors(run):
    header, data = read_model(run)
    header.pop("__metadata__")
    return {name: (entry["shape"], data[slice(*entry["data_offsets"])]) for name, entry in header.items()}


def write_tensors(run, tensors):
    header, data = {}, b""
    for name, (shape, content) in tensors.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    (run / "model/model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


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

    def test_a_prediction_takes_the_vocabulary_from_the_data_or_refuses(self):
        settings = ["model.type=gpt2", "data={path: data, sequence_length: 9}", "train.batch_size=5"]
        self.assertIn("vocabulary of 101\n", self.vit_train("describe", settings=settings).stdout)
        for command in ("describe", "plan"):
            errors = self.vit_train(command, settings=[*settings, "data.path=nowhere"], status=2).stderr
            self.assertIn("set model.vocab_size, since the data cannot tell it", errors)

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

    def score(self, model, *settings, **options):
        settings = ["data={path: data, sequence_length: 9}", *settings]
        done = self.vit_train("eval", "--model", model, "--json", settings=settings, **options)
        return json.loads(done.stdout)["loss"] if done.returncode == 0 else done.stderr

    def test_a_tied_table_is_read_under_any_of_its_names(self):
        self.run_in("run", "llama")
        wanted, tensors, run = self.score("run/model"), read_tensors(self.folder / "run"), self.folder / "run"
        self.assertEqual(self.score("run/model", "model.tie_word_embeddings=false"), wanted)
        table = tensors.pop("model.embed_tokens.weight")
        compiled = {"_orig_mod." + name.replace(".mlp", "._orig_mod.mlp"): one for name, one in tensors.items()}
        for stored in (
            tensors | {"lm_head.weight": table},
            tensors | {"lm_head.weight": table, "model.embed_tokens.weight": table},
            compiled | {"_orig_mod.model.embed_tokens.weight": table},
        ):
            write_tensors(run, stored)
            self.assertEqual(self.score("run/model"), wanted)
        other = (table[0], table[1][:-4] + bytes(4))
        write_tensors(run, tensors | {"lm_head.weight": other, "model.embed_tokens.weight": table})
        self.assertIn(
            "would discard the trained head", self.score("run/model", "parallel.tp_size=2", ranks=2, status=2)
        )

    def test_tables_grow_by_their_mean_and_keep_their_rows(self):
        self.run_in("old", "llama", "model.tie_word_embeddings=false")
        for name, source, layout in [("a", "old/model", "{tp_size: 3}"), ("b", "old", "{pp_size: 3}")]:
            keys = [f"model={{init_from: {source}, vocab_size: 250, tie_word_embeddings: false}}", "optimizer.lr=0"]
            self.run_in(name, "llama", *keys, f"parallel={layout}", ranks=3)
            old, new = read_tensors(self.folder / "old"), read_tensors(self.folder / name)
            for table in ("model.embed_tokens.weight", "lm_head.weight"):
                before, after = array("f", old[table][1]), array("f", new[table][1])
                self.assertEqual((new[table][0], after[: 101 * 24]), ([250, 24], before))
                for place in range(101 * 24, 250 * 24):
                    self.assertAlmostEqual(after[place], sum(before[place % 24 :: 24]) / 101, places=6)

    def test_linear_rope_is_llama_3s_with_every_pair_slowed(self):
        self.run_in("run", "llama", "model={rope_type: linear, initializer_range: 0.3}")
        config = json.loads((self.folder / "run/model/config.json").read_text())
        self.assertEqual(config["rope_scaling"], {"rope_type": "linear", "factor": 4})
        linear = self.score("run/model")
        slowed = self.score("run/model", "model={rope_type: llama3, rope_original_max_position_embeddings: 1}")
        self.assertAlmostEqual(linear, slowed, places=5)
        self.assertGreater(abs(linear - self.score("run/model", "model.rope_factor=1")), 1e-3)

    def test_generation_stops_at_the_datas_end_token_and_at_the_models(self):
        words = {"model": {"vocab": {f"t{number}": number for number in range(101)}}}
        (self.folder / "data/tokenizer.json").write_text(json.dumps(words))
        (self.folder / "data/tokenizer_config.json").write_text('{"bos_token": "t3", "eos_token": "t7"}')
        self.run_in("first", "gpt2")
        config = json.loads((self.folder / "first/model/config.json").read_text())
        self.assertEqual((config["bos_token_id"], config["eos_token_id"]), (3, 7))
        (self.folder / "first/model/generation_config.json").write_text('{"eos_token_id": [7, 8], "top_k": 5}')
        (self.folder / "data/tokenizer_config.json").write_text('{"eos_token": "t9"}')
        self.run_in("second", "gpt2", "model.init_from=first/model")
        for name, ends in [("config.json", [7, 9]), ("generation_config.json", [7, 8, 9])]:
            self.assertEqual(json.loads((self.folder / "second/model" / name).read_text())["eos_token_id"], ends)

    def test_a_gpt2s_sizes_may_have_the_other_families_names(self):
        self.run_in("run", "gpt2")
        wanted, path = self.score("run/model"), self.folder / "run/model/config.json"
        path.write_text(path.read_text().replace('"n_head"', '"num_attention_heads"'))
        self.assertEqual(self.score("run/model"), wanted)

    def test_a_width_that_transformers_cannot_load_is_named_before_training(self):
        settings = ["model={type: llama, hidden_size: 25, num_attention_heads: 4, vocab_size: 9}"]
        self.assertIn("only if its heads divide its width", self.vit_train("describe", settings=settings).stderr)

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
