"""Model folders: what `init_from` takes, and what a run exports."""

import json
import math
import struct

from harness import ROOT, Case, read_metrics, read_model, write_small_cifar

POSITIONS = "vit.embeddings.position_embeddings"
FROZEN = ["optimizer.lr=0", "train={max_steps: 1, batch_size: 4}", "data.max_test_images=4"]
ENCODERS = {
    "F32": lambda value: struct.pack("<f", value),
    "F16": lambda value: struct.pack("<e", value),
    "BF16": lambda value: struct.pack("<f", value)[2:],
}


def read_tensors(run):
    """Each name's shape and values."""
    header, data = read_model(run)
    del header["__metadata__"]
    return {
        name: (entry["shape"], [value for (value,) in struct.iter_unpack("<f", data[slice(*entry["data_offsets"])])])
        for name, entry in header.items()
    }


def write_tensors(path, tensors, dtype="F32"):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        begin, data = len(data), data + b"".join(map(ENCODERS[dtype], values))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_json(path):
    return json.loads(path.read_text())


class Folders(Case):
    def setUp(self):
        super().setUp()
        self.train("base", "model.patch_size=16", "model.initializer_range=0.2", "data.max_test_images=4")
        self.model = self.folder / "base/model"
        self.tensors = read_tensors(self.folder / "base")

    def tune(self, name, *settings, **options):
        return self.train(name, *FROZEN, "model={init_from: base/model, patch_size: 16}", *settings, **options)

    def name_labels(self, names):
        config = read_json(self.model / "config.json") | {"id2label": dict(enumerate(names))}
        (self.model / "config.json").write_text(json.dumps(config))

    def test_a_bare_backbone_in_linked_16_bit_shards(self):
        body = {  # in 64ths, which both 16-bit types hold exactly
            name: (shape, [round(value * 64) / 64 for value in values])
            for name, (shape, values) in self.tensors.items()
            if name.startswith("vit.")
        }
        bare = {name[4:]: tensor for name, tensor in body.items()} | {"pooler.dense.bias": ([24], [1] * 24)}
        homes = {name: ["F16", "BF16"][i % 2] for i, name in enumerate(bare)}
        for dtype in set(homes.values()):
            write_tensors(self.folder / dtype, {name: bare[name] for name in bare if homes[name] == dtype}, dtype)
            (self.model / dtype).symlink_to(f"../../{dtype}")
        (self.model / "model.safetensors").unlink()
        index = self.model / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": homes}))

        done = self.tune("run", "parallel={tp_mode: 2d, tp_size: 2, sharding_size: 2, sharding_stage: 3}", ranks=4)
        self.assertIn("the head is replaced by a new one for 10 labels, because the model has none", done.stdout)
        head = {"classifier.weight": ([10, 24], [0] * 240), "classifier.bias": ([10], [0] * 10)}
        self.assertEqual(read_tensors(self.folder / "run"), body | head)

        for changed, cause in [
            (homes | {"layernorm.bias": "gone"}, "gone: cannot open"),
            (homes | {"layernorm.bias": "../../F16"}, "must be in a file of the same folder"),
            (homes | {"extra": "F16"}, "tensor extra has no place"),
            ({name: homes[name] for name in homes if name != "layernorm.bias"}, "tensor layernorm.bias is missing"),
        ]:
            index.write_text(json.dumps({"weight_map": changed}))
            self.assertIn(cause, self.tune("refused", status=2).stderr)

    def test_the_head_stays_only_for_the_same_labels(self):
        write_small_cifar(self.folder / "data")
        names = [f"class {i}" for i in range(10)]
        (self.folder / "data/batches.meta.txt").write_text("\n".join(names))
        files = "data={source: files, path: data}"
        others = [*names[:3], "cat", *names[4:]]
        for run, before, setting, cause, after in [
            ("unnamed", [f"LABEL_{i}" for i in range(10)], files, None, names),
            ("same", names, files, None, names),
            ("other", others, files, 'label 3 is "cat" in the model and "class 3" in the data', names),
            ("nameless", others, "data.source=generated", None, others),
            ("fewer", others, "model.num_labels=2", "the model's has 10", ["LABEL_0", "LABEL_1"]),
        ]:
            with self.subTest(run):
                self.name_labels(before)
                log = self.tune(run, setting).stdout
                head = read_tensors(self.folder / run)["classifier.weight"]
                self.assertEqual(head, ([len(after), 24], [0] * 24 * len(after)) if cause else self.head())
                self.assertEqual("the head is replaced" in log, cause is not None)
                self.assertIn(cause or "weights  from base/model", log)
                id2label = read_json(self.folder / run / "model/config.json")["id2label"]
                self.assertEqual(id2label, {str(i): name for i, name in enumerate(after)})

    def head(self):
        return self.tensors["classifier.weight"]

    def test_positions_are_interpolated_as_in_pytorch(self):
        done = self.tune("run", "model.image_size=48", "parallel={tp_mode: 2d, tp_size: 2, sep_size: 2}", ranks=4)
        self.assertIn("positions are interpolated from 2x2 to 3x3", done.stdout)
        # torch.nn.functional.interpolate(torch.eye(2)[None, None], (3, 2), mode="bicubic")
        weights = [[1.0868056, -0.0868056], [0.5, 0.5], [-0.0868056, 1.0868056]]
        old = self.tensors[POSITIONS][1]
        wanted = old[:24] + [
            sum(rows[y] * columns[x] * old[24 * (1 + 2 * y + x) + feature] for y in range(2) for x in range(2))
            for rows in weights
            for columns in weights
            for feature in range(24)
        ]
        self.assertLess(math.dist(read_tensors(self.folder / "run")[POSITIONS][1], wanted), 1e-5)

    def test_preprocessing_follows_the_folder_unless_the_config_gives_it(self):
        file = self.model / "preprocessor_config.json"
        for i, (published, settings, wanted) in enumerate(
            [
                ({"size": 32}, [], ([0.5] * 3, [0.5] * 3, 2)),
                ({"image_mean": [1, 2, 3], "image_std": 4, "resample": 3}, [], ([1, 2, 3], [4] * 3, 3)),
                ({"do_normalize": False, "rescale_factor": 2 / 255}, [], ([0] * 3, [0.5] * 3, 2)),
                ({"resample": 1}, ["data={std: [1, 2, 3], resample: bicubic}"], ([0.5] * 3, [1, 2, 3], 3)),
            ]
        ):
            file.write_text(json.dumps(published))
            self.tune(str(i), *settings)
            got = read_json(self.folder / str(i) / "model/preprocessor_config.json")
            self.assertEqual((got["image_mean"], got["image_std"], got["resample"]), wanted)
        self.assertIn("preprocessor_config.json: data.resample must be", self.tune("refused", status=2).stderr)

    def test_the_processor_s_resize_and_crop_are_followed_and_exported(self):
        square = {"height": 32, "width": 32}
        for i, (published, wanted) in enumerate(
            [
                ({"size": [32, 32]}, (square, None)),
                ({"feature_extractor_type": "DeiTFeatureExtractor"}, ({"height": 37, "width": 37}, square)),
                (
                    {"image_processor_type": "BitImageProcessor", "size": 40, "crop_size": square},
                    ({"shortest_edge": 40}, square),
                ),
            ]
        ):
            (self.model / "preprocessor_config.json").write_text(json.dumps(published))
            self.tune(str(i))
            got = read_json(self.folder / str(i) / "model/preprocessor_config.json")
            self.assertEqual((got["size"], got.get("crop_size")), wanted)

    def test_preprocessing_that_is_unknown_or_cannot_be_followed_is_refused_until_keys_give_it(self):
        file = self.model / "preprocessor_config.json"
        file.write_text('{"size": {"height": 32, "width": 48}}')
        self.assertIn("data.crop_pct", self.tune("oblong", status=2).stderr)
        self.tune("oblong", "data.crop_pct=1")
        copy = self.folder / "copy"
        copy.mkdir()
        for name in ("config.json", "model.safetensors"):
            (copy / name).write_bytes((self.model / name).read_bytes())
        self.assertIn("has no preprocessor_config.json", self.tune("bare", "model.init_from=copy", status=2).stderr)
        self.assertFalse((self.folder / "bare").exists())
        words = ["predict", "--model", copy, ROOT / "tests/data/images/rgb.png"]
        self.assertIn("give data.mean and data.std", self.vit_train(*words, status=2).stderr)
        self.vit_train(*words, settings=["data={mean: [0, 0, 0], std: [1, 1, 1]}"])

    def test_other_spellings_give_the_same_model(self):
        def respell(name):
            for old, new in [
                ("encoder.layer", "layers"),
                *((f"attention.{part}", f"{part[0]}_proj") for part in ("query", "key", "value")),
                ("attention.output.dense", "attention.o_proj"),
                ("intermediate.dense", "mlp.fc1"),
                ("output.dense", "mlp.fc2"),
            ]:
                name = name.replace(old, new)
            return name

        write_tensors(self.model / "model.safetensors", {respell(name): one for name, one in self.tensors.items()})
        config = read_json(self.model / "config.json") | {"image_size": [32, 32], "hidden_act": "gelu_python"}
        del config["num_attention_heads"], config["patch_size"]
        (self.model / "config.json").write_text(json.dumps(config))
        self.vit_train(settings=[*FROZEN, "model.init_from=base/model", "data.source=generated", "output.dir=run"])
        self.assertEqual(read_tensors(self.folder / "run"), self.tensors)
        self.assertEqual(read_json(self.folder / "run/model/config.json")["num_attention_heads"], 12)


class Average(Case):
    def test_the_export_and_the_score_are_the_average_s_on_any_layout(self):
        job = ["optimizer={name: sgd, lr: 0.1, momentum: 0.5}", "model.drop_path_rate=0.5", "data.max_test_images=20"]
        steps = []
        for step in (1, 2, 3):
            self.train("plain", *job, f"train.max_steps={step}")
            steps.append(read_tensors(self.folder / "plain"))
        job.append("train.weight_average=0.5")
        self.train("run", *job, "parallel={sharding_size: 2, sharding_stage: 3}", ranks=2)
        self.train("run", *job, "train.max_steps=3", "parallel={tp_size: 2, pp_size: 2}", ranks=4)
        for name, (_, values) in read_tensors(self.folder / "run").items():
            wanted = [(a + 2 * b + 4 * c) / 7 for a, b, c in zip(*(step[name][1] for step in steps), strict=True)]
            self.assertLess(math.dist(values, wanted), 1e-5, name)

        self.train("again", "model.init_from=run/model", *FROZEN, "data.max_test_images=20")
        averaged, again, plain = (
            read_metrics(self.folder / run, "eval")[-1]["loss"] for run in ("run", "again", "plain")
        )
        self.assertLess(abs(averaged - again), 1e-5)
        self.assertGreater(abs(averaged - plain), 1e-4)
