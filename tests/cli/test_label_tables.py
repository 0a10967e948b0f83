"""Tables and lists that give images their labels and splits."""

from unicodedata import normalize

from test_folders import pictures, split
from test_images import JPEG, ImageCase

FLAT = split("train/", "test/")
COUNTS = {"cat": 8, "émeu": 6}


def rows(files, folder, form="{name},{label}"):
    names = [path.removeprefix(folder) for path in files if path.startswith(folder)]
    return [form.format(name=name, stem=name[:-4], label=name[:-5], cat=int("cat" in name)) for name in names]


def text(*lines):
    return "\n".join(lines).encode()


def with_tables(name, header, form, encode=str.encode, end="\n"):
    return FLAT | {
        name.format(part): encode(end.join([*header, *rows(FLAT, part + "/", form.replace("SPLIT", part))]))
        for part in ("train", "test")
    }


def pooled(header, form, folder="images/", scored="test", trained="train"):
    """One table for images that no folder splits. The last two of each class are scored."""
    lines = [
        form.format(path=f"{folder.format(label)}{label}{i}.png", label=label, split=(trained, scored)[i >= count - 2])
        for label, count in COUNTS.items()
        for i in range(count)
    ]
    return pictures(folder, COUNTS), [*header, *lines]


class Accepted(ImageCase):
    def assert_same_run(self, cases, expected):
        for files in cases:
            with self.subTest(list(files.values())[-1][:50]):
                self.assertEqual(self.result(self.lay_out(files)), expected)
                self.assertEqual(list(self.names.values()), ["cat", "émeu"])
                self.assertNotIn("warning", self.output)

    def test_every_form_gives_the_run_of_class_folders(self):
        both = [row for part in ("train", "test") for row in rows(FLAT, part + "/", part + "\\{name},{label}")]
        marks = with_tables("{}/_classes.csv", ["filename, cat, émeu"], "{name},{cat}.0,N{cat}")
        marks = {name: data.replace(b",N0", b",1").replace(b",N1", b",0") for name, data in marks.items()}
        cases = [
            with_tables("{}/metadata.csv", ["file_name,label"], "{name},{label}"),
            with_tables(
                "{}/Metadata.CSV", ["\ufeffsep=;", "Label; File Name;", ";;"], '"{label}" ; ./{name};', end="\r\n"
            ),
            with_tables(
                "{}/labels.tsv", ["Pets, 2024", "", "id\tclass"], "{stem}\t{label}", lambda s: s.encode("utf-16")
            ),
            with_tables("{}.csv", ["note,path,label"], '"a, ""b""\nc",/home/ann/SPLIT/{name},{label}'),
            with_tables("{}/gt.csv", [",id,Photo,label"], "0,1,{name},{label}", lambda s: normalize("NFD", s).encode()),
            with_tables("{}/metadata.jsonl", [], '{{"file_name": "{name}", "label": "{label}", "box": [1, 2]}}'),
            with_tables("{}.csv", ["Pets,"], "{name},{label}"),
            with_tables("meta/{}_list.txt", ["# pets"], "SPLIT/{stem}  {label}"),
            with_tables("{}list01.txt", [], "SPLIT/{name} {label}"),
            with_tables("{}.lst", [], "7\t{label}\tSPLIT/{name}"),
            split()
            | {"train_log.csv": b"epoch,phase,loss\n" + b"1,train,0.5\n1,val,0.6\n" * 2, "info.json": b'{"by": "Ann"}'}
            | {"sizes.csv": text("file,width,height", *rows(FLAT, "train/", "{name},32,32"))},
            marks,
            FLAT | {"metadata.csv": text("file_name,label", *reversed(both), both[0])},
            split(test="val/images/")
            | {"val/val_annotations.txt": text(*rows(FLAT, "test/", "{name}\t{label}\t0\t9"))}
            | {"train/cat/cat_boxes.txt": b"cat0.png\t0\t0\t9\t9", "sample_submission.csv": b"id,label\ncat0,7"},
        ]
        self.assert_same_run(cases, self.result(self.lay_out(split())))

    def test_a_table_or_a_list_decides_the_splits(self):
        def table(header, form, *more):
            files, lines = pooled([header], form, *more)
            return files | {"metadata.csv": text(*lines)}

        def lists(form, folder, name="{}.txt"):
            files, lines = pooled([], "{split}" + form, folder, "val")
            return files | {
                name.format(part): text(*(line.removeprefix(part) for line in lines if line.startswith(part)))
                for part in ("train", "val")
            }

        files, lines = pooled([], "{split}/{path}", "{}/")
        folders = {line: files[line.split("/", 1)[1]] for line in lines}
        cases = [
            table("file_name,label,split", "{path},{label},{split}"),
            table("file_name,split", "{path},{split}", "{}/", "Validation"),
            table("path,label,data set", "{path},{label},{split}", "train/"),
            table("path,label,is_valid", "{path},{label},{split}", "{}/", "True", "False"),
            lists("{path} {label}", "my photos/"),
            lists("{path}", "{}/"),
            lists("{path},{label}", "images/", "{}/labels.csv"),
            table("path,label,is_training_image", "{path},{label},{split}", "images/", "0", "1"),
            table("path,label,in_test", "{path},{label},{split}", "images/", "yes", "no"),
            table("path,holdout", "{path},{split}", "{}/", "True", "False"),
            table("path,label,train_set", "{path},{label},{split}", "images/", "0", "1"),
            table("path,label,part", "{path},{label},{split}", "images/", "test_set", "train_set"),
            table("path,label,subset", "{path},{label},{split}", "images/", "eval"),
            table("path,label,Usage", "{path},{label},{split}", "images/", "PublicTest", "Training"),
            table("path,label,is_val,is_test", "{path},{label},{split}", "images/", "0,1", "0,0"),
            {name.replace("train/", "all/train/").replace("test/", "all/test/"): data for name, data in folders.items()}
            | {"more/a.jpg": JPEG, "labels.csv": text("file,label", "a.jpg,", *rows(pictures("", COUNTS), ""))},
        ]
        self.assert_same_run(cases, self.result(self.lay_out(folders)))

    def test_a_competition_s_table_with_no_labelled_split_to_score(self):
        table = {"train.csv": text("image_id,label", *rows(pictures("", COUNTS), ""))}
        cases = [
            pictures("images/", COUNTS) | table,
            pictures("train_images/", COUNTS) | {"test_images/a.jpg": JPEG} | table,
            pictures("images/", COUNTS) | {"images/a.jpg": JPEG, "test.csv": b"image_id,width\na.jpg,3"} | table,
            {f"{int(name[-5]) // 3}/{name}": data for name, data in pictures("", COUNTS).items()} | table,
        ]
        self.assert_same_run(cases, self.result(self.lay_out(pictures("{}/", COUNTS))))

    def test_a_number_is_one_class_however_it_is_written_and_a_missing_value_is_none(self):
        labels = ["1", "1.0", "1.00e+00", "2", "2.0", "2", "2", "NA", "-1", "nan", "", "None", "?", "inf"]
        files = {f"{i}.jpg": JPEG for i in range(len(labels))}
        self.result(self.lay_out(files | {"labels.csv": text("id,label", *map("{},{}".format, range(99), labels))}))
        self.assertIn("ignores 7 images without a label", self.output)
        self.assertIn("images: 1 2+1, 2 3+1\n", self.output)

    def test_rows_that_are_skipped_are_named_and_leave_their_split(self):
        files, lines = pooled(["file,label,split"], "{path},{label},{split}")
        skip = "data.skip_broken_images=true"
        expected = self.result(self.lay_out(files | {"a.csv": text(*lines)}))
        self.assertEqual(self.result(self.lay_out(files | {"a.csv": text(*lines, "x.png,cat,test")}), skip), expected)
        self.assertIn('a.csv:16: "x.png" is not there; it is skipped', self.output)
        trained = {path: data for path, data in files.items() if any(path in one for one in lines if "train" in one)}
        root = self.lay_out(trained | {"a.csv": text(*lines)})
        self.assert_refused(["no labelled image to score"], f"data.path={root}", skip)

    def test_keys_settle_what_is_ambiguous(self):
        expected = self.result(self.lay_out(split()))
        breeds = with_tables("{}.csv", ["file,breed,label"], "{name},{label},x")
        self.assertEqual(self.result(self.lay_out(breeds), "data.label_column=Breed"), expected)
        more = with_tables("{}.csv", ["file,label"], "{name},{label}") | {"train/new.jpg": JPEG, "old.csv": b"a.jpg"}
        self.assertEqual(self.result(self.lay_out(more), "data.label_tables=[train.csv, test.csv]"), expected)
        self.assertIn("ignores 1 image without a label, such as train/new.jpg", self.output)
        captions = split() | {"metadata.csv": b"file_name,text\ncat0.png,a cat"}
        self.assertEqual(self.result(self.lay_out(captions), "data.label_tables=[]"), expected)


class Refused(ImageCase):
    def test_a_table_that_is_broken_or_ambiguous_never_gives_way_to_the_folders(self):
        files = pictures("batch1/", {"cat": 1}) | pictures("batch2/", {"émeu": 1, "x": 1})

        def table(more, header="file_name,label", first="cat0.png,cat", encoding="utf-8", name="metadata.csv"):
            return files | {name: f"{header}\n{first}\n{more}".encode(encoding)}

        self.assert_data_refused(
            [
                (table("gone.png,cat"), 'metadata.csv:3: "gone.png" is not there'),
                (table("a/x0.png,cat"), '"a/x0.png" is not there'),
                (table("x0.png,dog"), "émeu0.png: metadata.csv has no row"),
                (table("cat0.png,dog"), "metadata.csv:3:", "another label"),
                (table("x0.png,cat, black"), "metadata.csv:3:", "more cells"),
                (table('"x0.png,cat'), "metadata.csv:3:", "never closed"),
                (table("émeu0.png,émeu", encoding="cp1252"), "metadata.csv:3:", "CSV UTF-8"),
                (table("x0,cat") | {"batch1/x0.jpg": JPEG}, "may be batch1/x0.jpg or batch2/x0.png"),
                (table("x0.png,\"['cat', 'dog']\""), "metadata.csv:3:", "one label"),
                (table("x0,Cat.\némeu0,cat") | {"test/cat/a.jpg": JPEG}, '"Cat." and "cat" look like one class'),
                (table("x0,0\némeu0,1", first="cat0,-1"), "-1 may be a class"),
                (table("", "file_name,breed"), "data.label_column"),
                (table("", "id,label", "17,cat", name="pets.csv"), 'pets.csv:2: "17" is not there'),
                (table("x0,1,1", "image,cat,dog", "cat0,1,0"), "metadata.csv:3:", "exactly one class"),
                (table("x0,dog,2", "image,label,split", "cat0,cat,train"), 'metadata.csv:3: the split is "2"'),
                (table("cat0,cat,val", "image,label,split", "cat0,cat,train"), "another split"),
                (table("x0,#REF!"), '"#REF!" is not one label'),
                (table("x0,0,1", "id,cat,dog", "gone,1,0"), '"gone" is not there'),
                (files | {"pets.csv": b"file,label\n"}, "has no rows"),
                (files | {"labels.csv": b"cat0.png"}, "neither a label nor a split"),
                (files | {"val.txt": b""}, "names no image"),
                (files | {"train.txt": b"cat0.png 0 1 0"}, "train.txt:1:", "one label"),
                (files | {"labels.xlsx": b"PK"}, "labels.xlsx: a table is read only as CSV"),
                (files | {"pets.xlsx": b"PK"}, "pets.xlsx: a table is read only as CSV"),
                (files | {"data.json": b'{"cat0.png": "cat"}'}, "data.json: a table is read only as CSV"),
                (files | {"labels.json": b"[0, 1, 1]", "classes.txt": b"cat\nemu"}, "labels.json: "),
                (table("x0,x\némeu0,émeu") | {"folds.json": b'{"val": ["x0"]}'}, "folds.json: a table is read"),
                (table("b,pug\nc,chow\nd,chow", "id,breed", "a,pug", name="pets.csv"), "seems to give labels"),
                (files | {"labels.txt": b"a 0\nb 1\nc 0\nd 1\ne 1"}, "seems to give labels"),
                (table("x0,None\némeu0,dog"), 'metadata.csv:3: "None" may be a class or no label'),
                (table("x0,dog,1", "image,label,subset", "cat0,cat,0"), 'metadata.csv:2: the split is "0"'),
                (table("x0,dog,1,1", "image,label,is_train,is_test", "cat0,cat,1,0"), "disagree on the split"),
                (table("x0,dog,1", "image,label,pcr_test", "cat0,cat,0"), '"pcr_test" may mark a split'),
                (FLAT | {"train.txt": b"test/cat0.png 0"}, "would be trained on"),
            ]
        )
