"""Runs the built binary as a user does."""

import contextlib
import json
import os
import shutil
import signal
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("VIT_TRAIN", ROOT / "build" / "vit_train"))
MPIRUN = [os.environ.get("VIT_MPIRUN", "mpirun"), "--oversubscribe"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")} | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or mpirun takes two seconds to end a job that has failed
}

TINY = [
    "data.source=generated",
    "model.patch_size=8",
    "model.hidden_size=24",
    "model.num_attention_heads=3",
    "model.num_hidden_layers=2",
    "model.intermediate_size=31",
    "train.max_steps=2",
]
ENDLESS = "train={max_steps: null, epochs: 100000}"


def command(ranks, words, settings):
    launcher = [*MPIRUN, "-np", str(ranks)] if ranks else []
    return [*launcher, str(BINARY), *map(str, words), *(word for setting in settings for word in ("--set", setting))]


def read_metrics(folder, event):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def read_model(folder):
    data = (folder / "model" / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def read_tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def read_threads(pid, name):
    """That file of /proc for each of a process's threads, but for those that end meanwhile."""
    texts = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            texts.append((thread / name).read_text())
    return texts


def list_checkpoints(folder):
    return sorted(os.listdir(folder / "checkpoints"))


def write_small_cifar(folder, salt=0):
    """Twenty training images and four test images. `salt` changes one pixel."""
    folder.mkdir()
    for file, name in enumerate([*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]):
        images = range(4 * file, 4 * file + 4)
        data = bytearray(b"".join(bytes([n % 10, *(i * (n + 3) % 251 for i in range(3072))]) for n in images))
        data[5000] ^= salt if file == 2 else 0
        (folder / name).write_bytes(data)


class Live:
    """A run that goes on until something stops it."""

    def __init__(self, case, name, settings, ranks, environment=None, prefix=()):
        self.case, self.folder, self.ranks = case, case.folder / name, ranks
        words = [*prefix, *command(ranks, [], [*TINY, ENDLESS, *settings, f"output.dir={name}"])]
        environment = ENVIRONMENT | (environment or {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(words, cwd=case.folder, env=environment, text=True, **pipes)
        case.addCleanup(self.process.__exit__, None, None, None)
        case.addCleanup(self.process.terminate)
        self.wait_until(lambda: any(path.stat().st_size for path in self.folder.glob("metrics.jsonl")))

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.terminate()
                self.case.fail("".join(self.process.communicate()))
            time.sleep(0.005)

    def pid(self, rank):
        if not self.ranks:
            return self.process.pid
        children = " ".join(path.read_text() for path in Path(f"/proc/{self.process.pid}/task").glob("*/children"))
        sign = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
        return next(int(pid) for pid in children.split() if sign in Path(f"/proc/{pid}/environ").read_bytes())

    def lines(self):
        return (self.folder / "metrics.jsonl").read_text().count("\n")

    def stop(self, status=3):
        """Returns all that the run has printed."""
        os.kill(self.pid(0), signal.SIGUSR1)
        return self.ended(status)

    def ended(self, status):
        out, errors = self.process.communicate(timeout=120)
        self.case.assertEqual(self.process.returncode, status, out + errors)
        return out + errors


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def vit_train(self, *words, ranks=0, settings=(), status=0, environment=None, prefix=()):
        """Without ranks, there is no mpirun."""
        done = subprocess.run(
            [*prefix, *command(ranks, words, settings)],
            cwd=self.folder,
            env=ENVIRONMENT | (environment or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def need(self, *words):
        """Skips the test unless this command succeeds."""
        if shutil.which(words[0]) is None or subprocess.run(words, capture_output=True, check=False).returncode != 0:
            self.skipTest(f"needs to run {' '.join(words)}")

    def train(self, name, *settings, words=(), **options):
        """Trains a tiny model into the folder `name`."""
        return self.vit_train(*words, settings=[*TINY, *settings, f"output.dir={name}"], **options)

    def start(self, name, *settings, ranks=0, **options):
        """Returns once the run has logged a step."""
        return Live(self, name, settings, ranks, **options)
