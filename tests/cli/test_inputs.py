"""Files as people have them, broken ones, and ones past the limits."""

import contextlib
import gzip
import io
import json
import os
import pickle
import random
import resource
import signal
import struct
import subprocess
import sys
import tarfile
import types
import zipfile
from pathlib import Path
from unittest import mock

from harness import ENVIRONMENT, TINY, Case, command, read_metrics

BATCHES = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
JOB = [*(s for s in TINY if not s.startswith("data.")), "device=cpu", "train.batch_size=10"]
PAGE = b"<!DOCTYPE html>\n<html><body>404 Not Found</body></html>\n"


class Call:
    """Pickles as a call of `module.name`, which need not be installed."""

    def __init__(self, function, arguments, state=None):
        self.function, self.arguments, self.state = function, arguments, state

    def __reduce__(self):
        module, _, name = self.function.rpartition(".")
        stand_in = type(name, (), {"__module__": module})
        return vars(sys.modules[module]).setdefault(name, stand_in), self.arguments, self.state


def dumps(value, protocol=4):
    names = ["numpy", "numpy.core.multiarray", "numpy._core.numeric"]
    with mock.patch.dict(sys.modules, {name: types.ModuleType(name) for name in names}):
        return pickle.dumps(value, protocol)


def array(data, shape, dtype="u1", fortran=False, protocol=4):
    """What NumPy reduces an array to."""
    dtype = Call("numpy.dtype", (dtype, False, True), (3, "<", None, None, None, -1, -1, 0))
    if protocol == 5:
        return Call("numpy._core.numeric._frombuffer", (bytearray(data), dtype, shape, "C"))
    return Call("numpy.core.multiarray._reconstruct", (None, (0,), b"b"), (1, shape, dtype, fortran, data))


def python2_batch(labels, pixels):
    """The official files' form, whose strings Python 3 cannot write."""
    return (
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b"
        b"\x87Rq\x05(K\x01M%bM\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89T%b%btbU\x06labelsq\x08]q\t(%beu."
    ) % (struct.pack("<H", len(labels)), struct.pack("<I", len(pixels)), pixels, b"".join(b"K%c" % n for n in labels))


def python3_batch(labels, pixels):
    return dumps({b"batch_label": "a", b"labels": labels, b"data": array(pixels, (len(labels), 3072))})


def python5_batch(labels, pixels):
    wide = array(struct.pack(f"<{len(labels)}q", *labels), (len(labels),), "i8", protocol=5)
    return dumps({"labels": wide, "data": array(pixels, (len(labels), 3072), protocol=5)}, 5)


def batches():
    draw = random.Random(1)
    return {name: ([draw.randrange(10) for _ in range(4)], draw.randbytes(4 * 3072)) for name in BATCHES}


def binary_edition(folder="cifar-10-batches-bin"):
    files = {
        f"{folder}/{name}.bin": b"".join(bytes([n]) + pixels[i * 3072 : (i + 1) * 3072] for i, n in enumerate(labels))
        for name, (labels, pixels) in batches().items()
    }
    return files | {f"{folder}/batches.meta.txt": "\n".join([*NAMES, "", ""]).encode()}


def python_edition(write=python2_batch, folder="cifar-10-batches-py"):
    files = {f"{folder}/{name}": write(*batch) for name, batch in batches().items()}
    return files | {f"{folder}/batches.meta": dumps({"label_names": NAMES}, 2), f"{folder}/readme.html": PAGE}


def tar(*file_sets):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in (file for files in file_sets for file in files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def set_caps():
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    if "ASAN_OPTIONS" not in os.environ:  # AddressSanitizer reserves terabytes
        resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))


class InputCase(Case):
    def lay_out(self, files):
        """Writes the files into a new folder, and returns its name."""
        root = f"données {len(list(self.folder.iterdir()))}"
        (self.folder / root).mkdir()
        for name, data in files.items():
            (self.folder / root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / root / name).write_bytes(data)
        return root

    def assert_refused(self, parts, *settings, words=()):
        """Under a cap of 20 s of CPU time and 512 MiB of memory."""
        done = subprocess.run(
            command(0, words, [*JOB, *settings, "output.dir=out"]),
            cwd=self.folder,
            env=ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
            preexec_fn=set_caps,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 2, done.stderr)
        for part in parts:
            self.assertIn(part, done.stderr)
        self.assertFalse((self.folder / "out").exists())

    def assert_data_refused(self, cases, path=""):
        for files, *parts in cases:
            with self.subTest(parts):
                self.assert_refused(parts, f"data.path={self.lay_out(files)}/{path}")


class Accepted(InputCase):
    def result(self, *settings, words=(), environment=None):
        output = self.folder / self.lay_out({}) / "run"
        self.vit_train(*words, settings=[*settings, f"output.dir={output}"], environment=environment)
        return (
            [line["loss"] for line in read_metrics(output, "step") + read_metrics(output, "eval")],
            (output / "model/model.safetensors").read_bytes(),
            json.loads((output / "model/config.json").read_text())["id2label"],
        )

    def test_a_validation_split_is_the_last_training_images_of_each_class(self):
        draw = random.Random(2)
        images = [bytes([i % 10]) + draw.randbytes(3072) for i in range(50)]

        def data(train, test):
            share = len(train) // 5
            parts = [*(train[i * share : (i + 1) * share] for i in range(5)), test]
            files = {f"{name}.bin": b"".join(part) for name, part in zip(BATCHES, parts, strict=True)}
            return f"data.path={self.lay_out(files)}"

        whole = [data(images[:40], images[40:]), "data.eval_split=val"]
        expected = self.result(*JOB, data(images[:30], images[30:40]))
        self.assertTrue(self.result(*JOB, *whole, "data.val_fraction=0.25") == expected)
        self.assert_refused(["data.val_fraction", "no image to score"], *whole, "data.val_fraction=0.001")
        self.assert_refused(["data.val_fraction", "no image to train on"], *whole, "data.val_fraction=0.999")

    def test_every_form_of_the_data_gives_the_same_run(self):
        binary, python = binary_edition(), python_edition()
        expected = self.result(*JOB, f"data.path={self.lay_out(binary)}/cifar-10-batches-bin")
        self.assertEqual(expected[2], {str(label): name for label, name in enumerate(NAMES)})
        from_a_mac = {f"./{name}": data for name, data in binary.items()} | {"cifar-10-batches-bin/._test_batch": b"x"}
        notepad = {"cifar-10-batches-bin/batches.meta.txt": "\r\n".join(NAMES).encode("utf-16")}
        halves = tar(binary)[:9999], tar(binary)[9999:]
        forms = {
            "the parent": (binary | notepad, ""),
            "Python 2": (python, "cifar-10-batches-py"),
            "Python 3": (python_edition(python3_batch, "renamed"), ""),
            "protocol 5": (python_edition(python5_batch), ""),
            "both editions": (binary | python, ""),
            "torchvision's root": (python | {"cifar-10-python.tar.gz": b"not read"}, ""),
            "the archive's parent": ({"cifar-10-python.tar.gz": gzip.compress(tar(python))}, ""),
            "tar.gz": ({"a.tar.gz": gzip.compress(tar(from_a_mac))}, "a.tar.gz"),
            "gzip in two parts": ({"a.tgz": b"".join(map(gzip.compress, halves))}, "a.tgz"),
            "inflated by a browser": ({"a.tar.gz": tar(python_edition(folder="été"))}, "a.tar.gz"),
            "no folder inside": ({"a.tar": tar(binary_edition("."))}, "a.tar"),
            "zip": ({"archive.zip": zipped(python_edition(folder="été"))}, "archive.zip"),
        }
        for name, (files, path) in forms.items():
            with self.subTest(name):
                root = self.lay_out(files)
                before = sorted((self.folder / root).rglob("*"))
                self.assertTrue(self.result(*JOB, f"data.path={root}/{path}") == expected)
                self.assertEqual(sorted((self.folder / root).rglob("*")), before)

    def test_a_config_from_windows_gives_the_same_run(self):
        root = self.lay_out(binary_edition())
        expected = self.result(*JOB, f"data.path={root}", "seed=10", "optimizer.lr=0.003", "data.shuffle=false")
        text = f"---\nx-o: &o {{lr: '3E-3'}}\nseed: 010\ntrain:\noptimizer:\n  <<: *o\ndata:\n  path: ~/{root}\n"
        (self.folder / "é b.yaml").write_text(text + "  shuffle: No\n...\n", encoding="utf-16", newline="\r\n")
        home = {"HOME": str(self.folder)}
        self.assertTrue(self.result(*JOB, words=["--config", "~/é b.yaml"], environment=home) == expected)


class Refused(InputCase):
    def test_broken_folders(self):
        binary, python = binary_edition("b"), python_edition(folder="p")
        short = {name: data for name, data in python.items() if name != "p/data_batch_5"}
        changed = {"b/test_batch.bin": flipped(binary["b/test_batch.bin"], 9)}
        lfs = b"version https://git-lfs.github.com/spec/v1\n"
        self.assert_data_refused(
            [
                ({"batch.bin": b""}, "does not hold CIFAR-10's data_batch_1.bin or data_batch_1"),
                (short, "p/data_batch_5: cannot open"),
                (binary | changed | python, "/b and ", "/p hold different data"),
                (binary | {"b/data_batch_2.bin": python["p/data_batch_2"]}, "data_batch_2.bin", "a Python pickle"),
                (binary | {"b/data_batch_2.bin": lfs}, "data_batch_2.bin", "a Git LFS pointer"),
                (python | {"p/data_batch_2": binary["b/data_batch_2.bin"]}, "data_batch_2: this is not a pickle"),
                (python | {"p/data_batch_2": PAGE}, "data_batch_2", "a web page"),
            ]
        )
        self.assert_data_refused([(binary, "give the folder that holds them all")], "b/test_batch.bin")

    def test_broken_pickles(self):
        pixels = bytes(2 * 3072)
        good = {"data": array(pixels, (2, 3072)), "labels": [1, 2]}
        cases = [
            (dumps(good)[:4000], "at byte", "is cut short"),
            (dumps(good | {"labels": [1, 10]}), "image 2 has label 10; labels go from 0 to 9"),
            (dumps(good | {"labels": array(b"\x01\xff", (2,), "i1")}), "image 2 has label -1"),
            (dumps(good | {"labels": [1, 2.5]}), "'labels' has an item that is not an integer"),
            (dumps(good | {"labels": [1]}), "'labels' has 1 items, not 2"),
            (dumps(good | {b"labels": [3, 4]}), "has 'labels' twice"),
            (dumps({"data": good["data"], "fine_labels": [1, 2]}), "has no 'labels'"),
            (dumps(good | {"data": array(pixels, (2, 32, 32, 3))}), "'data' has shape [2, 32, 32, 3]"),
            (dumps(good | {"data": array(pixels, (2 + 2**54, 3072))}), "do not make the shape"),  # 6144 in 64 bits
            (dumps(good | {"data": array(pixels, (2, 768), "f4")}), "'data' has the dtype 'f4'"),
            (dumps(good | {"data": array(pixels, (2, 3072), fortran=True)}), "not stored row by row"),
            (dumps(good, 2), "save it with protocol 3 or later"),
            (b"\x80\x02cos\nmkdir\nU\x03out\x85R.", "at byte 2, the pickle asks for os.mkdir"),
            (b"\x80\x04\x8e" + struct.pack("<Q", 2**63 - 1), "is cut short"),
            (b"\x80\x04N" + b"\x85" * 4_000_000, "over the limit of 4,000,000 steps"),
        ]
        python = python_edition(folder=".")
        self.assert_data_refused((python | {"./test_batch": data}, "test_batch: ", *parts) for data, *parts in cases)

    def test_broken_archives(self):
        binary = binary_edition("b")
        packed = gzip.compress(tar(binary))
        bad_label = {"b/test_batch.bin": b"\x0a" + bytes(3072)}
        cases = [
            (PAGE, "is not a .tar.gz, .tar or .zip archive but a web page"),
            (b"", "but an empty file"),
            (packed[: len(packed) // 2], "cut short"),
            (packed[:-4], "cut short"),
            (flipped(packed, len(packed) // 2), "damaged"),
            (gzip.compress(tar(binary), 0).replace(binary["b/test_batch.bin"][1:9], bytes(8)), "checksum"),
            (flipped(zipped(binary), 5000), "damaged", "b/data_batch_1.bin"),
            (tar(binary)[:20000], "cut short", "b/data_batch_2.bin"),
            (tar(dict(list(binary.items())[1:])), "a.tar.gz:b: data_batch_1.bin is missing"),
            (tar(binary | bad_label), "a.tar.gz:b/test_batch.bin: record 1, at byte 0, has label 10"),
            (tar(binary, bad_label), "holds b/test_batch.bin twice"),
            (tar({"cat.png": b"x"}), "does not hold CIFAR-10's"),
        ]
        self.assert_data_refused((({"a.tar.gz": data}, "a.tar.gz", *parts) for data, *parts in cases), "a.tar.gz")

    def test_archives_past_the_limits(self):
        vast = tarfile.TarInfo("test_batch.bin")
        vast.size = 2**62
        zeros = gzip.compress(bytes(1 << 20))
        cases = [
            (gzip.compress(vast.tobuf(tarfile.GNU_FORMAT)), "unpacks to more than 256.0 MiB"),
            (gzip.compress(tar(binary_edition())) + zeros * 2000, "unpacks to more than 256.0 MiB"),
            (tar({f"{i}/test_batch": b"" for i in range(1001)}), "over the limit of 1,000 data files"),
        ]
        self.assert_data_refused((({"a.tar.gz": data}, "a.tar.gz", *parts) for data, *parts in cases), "a.tar.gz")

    def test_configs_past_the_limits(self):
        laughs = "x-0: &0 1\n" + "".join(f"x-{i + 1}: &{i + 1} [{f'*{i}, ' * 9}]\n" for i in range(30))
        for text, cause in [("[" * 2**20, "limit of 32 levels"), (laughs, "limit of 100,000 values"), (",", "YAML")]:
            with self.subTest(cause):
                (self.folder / "run.yaml").write_text(text)
                self.assert_refused(["run.yaml:", cause], words=["--config", "run.yaml"])
        self.assert_refused(["/dev/zero", "limit of 1048576 bytes"], words=["--config", "/dev/zero"])

    def test_broken_models(self):
        self.train("first")
        model = {path.name: path.read_bytes() for path in (self.folder / "first/model").iterdir()}
        weights = model["model.safetensors"]
        for name, data, *parts in [
            ("model.safetensors", weights.replace(b"[10,24]", b"[24,10]"), "classifier.weight has shape [24, 10]"),
            ("model.safetensors", weights[:-1], "cut short"),
            ("model.safetensors", PAGE, "a web page"),
            ("model.safetensors", safetensors(b"[" * 10**7), "limit of 32 levels"),
            ("model.safetensors", safetensors(b'{"a":[' + b"0," * 4 * 10**6), "limit of 3,000,000 values"),
            ("config.json", b"[" * 10**6, "limit of 32 levels"),
        ]:
            with self.subTest(parts):
                folder = self.lay_out(model | {name: data})
                self.assert_refused([name, *parts], "data.source=generated", f"model.init_from={folder}")
        folder = self.lay_out(model | {"model.safetensors": struct.pack("<Q", 2**31)})
        os.truncate(self.folder / folder / "model.safetensors", 2**32)
        self.assert_refused(["over the limit of 100,000,000"], "data.source=generated", f"model.init_from={folder}")


def memory_files(process):
    """The inodes of a process's unpacked archives."""
    inodes = set()
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:vit_train" in os.readlink(link):
                inodes.add(link.stat().st_ino)
    return inodes


class Sharing(InputCase):
    def test_ranks_share_one_unpacked_archive_that_has_no_path(self):
        root = self.folder / self.lay_out({"a.tar.gz": gzip.compress(tar(python_edition()))})
        settings = [*JOB, f"data.path={root}/a.tar.gz", "train.max_steps=null", "train.epochs=1000000"]
        words = command(3, [], settings)
        binary = words.index("3") + 1
        words[binary:binary] = ["sh", "-c", 'echo $$ >>ranks; exec "$@"', "sh"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(words, cwd=self.folder, env=ENVIRONMENT, text=True, **streams) as job:
            try:
                self.assertTrue(any("20 training and 4 test images" in line for line in job.stdout))
                ranks = [int(rank) for rank in (self.folder / "ranks").read_text().split()]
                files = [memory_files(rank) for rank in ranks]
                os.kill(ranks[0], signal.SIGKILL)
                job.communicate(timeout=120)
            finally:
                job.terminate()
        self.assertEqual([len(inodes) for inodes in files], [1, 1, 1])
        self.assertEqual(len(set.union(*files)), 1)
        self.assertEqual([path.name for path in root.iterdir()], ["a.tar.gz"])
