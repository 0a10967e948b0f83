"""That a run's work is kept, and that the user hears of any that is not."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import threading
import time

from harness import (
    ENVIRONMENT,
    MPIRUN,
    TINY,
    Case,
    command,
    list_checkpoints,
    read_metrics,
    read_model,
    read_tree,
    write_small_cifar,
)
from test_images import JPEG, png

# An epoch of one step, and then an evaluation of 500 batches that takes seconds.
SLOW_EVALUATION = [
    "model={patch_size: 1, hidden_size: 48}",
    "data.max_train_images=1",
    "train={batch_size: 1, max_steps: null, epochs: 2}",
    "device=cpu",
]
FILES = ["data={source: files, path: data}", "train.batch_size=4", "device=cpu"]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-????????"))


class Saving(Case):
    def test_an_epoch_is_saved_before_its_evaluation_which_a_signal_ends(self):
        run = self.start("run", *SLOW_EVALUATION, ranks=2)
        run.wait_until(lambda: saved_steps(run.folder))
        self.assertIn("stopped on USR1 after step 1, which is saved", run.stop())
        self.assertEqual(read_metrics(run.folder, "eval"), [])
        self.train("run", *SLOW_EVALUATION, "train.max_steps=1")
        self.assertEqual([(line["step"], line["total"]) for line in read_metrics(run.folder, "eval")], [(1, 500)])

    def test_term_during_an_evaluation_saves_the_trained_weights_and_no_score(self):
        job = [*SLOW_EVALUATION, "checkpoint.every_epochs=5", "train.weight_average=0.5"]
        run = self.start("run", *job, ranks=2)
        os.kill(run.pid(1), signal.SIGTERM)
        self.assertIn("stopped on TERM after step 1, which is saved", run.ended(3))
        self.assertEqual(read_metrics(run.folder, "eval"), [])
        whole = self.start("whole", *job, ranks=2)
        whole.stop()
        for part in ("checkpoints/step-00000001/part-00000.bin", "checkpoints/step-00000001/part-00001.bin"):
            self.assertEqual((run.folder / part).read_bytes(), (whole.folder / part).read_bytes())

    def test_the_clock_saves_and_a_restart_names_the_lost_steps(self):
        job = ["train.batch_size=1", "data.max_test_images=1"]
        run = self.start("run", *job, "checkpoint.every_minutes=0.0001", ranks=2)
        run.wait_until(lambda: saved_steps(run.folder))
        self.assertLess(saved_steps(run.folder)[0], 2000)
        stop = f"`kill -USR1 {run.pid(0)}`"
        self.assertRegex(run.stop(), f"\nstop     with {stop} .* after Ctrl-C, mpirun may leave")

        self.assertIn("every 10 min", self.train("other", *job, "train.max_steps=3").stdout)
        self.train("other", *job, "train.max_steps=6")
        for name in ("model", "checkpoints/step-00000006"):
            shutil.rmtree(self.folder / "other" / name)
        self.assertIn("lost     steps 4 to 6,", self.train("other", *job, "train.max_steps=6").stdout)

    def test_a_read_that_fails_is_not_damage_and_changes_nothing(self):
        self.need("strace", "true")
        self.train("run", "checkpoint.every_steps=1")
        before = read_tree(self.folder / "run")
        reads = "read,pread64"
        for name, calls, error in [
            ("metrics.jsonl", reads, "EACCES"),
            ("model/config.json", reads, "EIO"),
            ("checkpoints/step-00000002/manifest.json", reads, "ESTALE"),
            ("checkpoints/step-00000002/part-00000.bin", reads, "ESTALE"),
            ("checkpoints/step-00000002/config.yaml", "openat", "ESTALE"),
        ]:
            with self.subTest(name):
                run = self.folder.resolve() / "run"
                fault = ["strace", "-o", os.devnull, "-P", run / name, "-e", f"inject={calls}:error={error}:when=1"]
                self.assertIn(f"{name}: cannot ", self.train(run, "train.max_steps=3", prefix=fault, status=2).stderr)
                self.assertEqual(read_tree(self.folder / "run"), before)

    def test_a_folder_that_each_host_has_its_own_copy_of_is_refused(self):
        self.train("run")
        shutil.copytree(self.folder / "run", self.folder / "copy")
        (self.folder / "empty/checkpoints").mkdir(parents=True)
        before = read_tree(self.folder / "run")
        for folders in [("run", "copy"), ("new", "empty")]:
            first, second = (command(1, [], [*TINY, "train.max_steps=4", f"output.dir={name}"]) for name in folders)
            words = [*first, ":", *second[2:]]
            done = subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)
            self.assertEqual(done.returncode, 2)
            self.assertIn("all hosts must share output.dir", done.stderr)
        self.assertEqual(read_tree(self.folder / "run"), before)

    def test_a_checkpoint_is_not_committed_without_every_part(self):
        for name in ("run", "elsewhere/checkpoints"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "view").symlink_to("run")
        by_rank = 'test "$OMPI_COMM_WORLD_RANK" = 0 || set -- "$@" --set output.dir=view; exec "$@"'
        run = self.start("run", "checkpoint.keep=1000", prefix=[*MPIRUN, "-np", "2", "sh", "-c", by_rank, "sh"])
        (self.folder / "new view").symlink_to("elsewhere")
        (self.folder / "new view").replace(self.folder / "view")
        self.assertRegex(run.ended(1), r"part-00001.bin: cannot .* was not saved")
        for step in saved_steps(run.folder):
            self.assertTrue((run.folder / f"checkpoints/step-{step:08}/part-00001.bin").exists())

    def test_a_model_that_is_cut_short_is_exported_again(self):
        self.train("run")
        before = read_tree(self.folder)
        for name in ("model.safetensors", "preprocessor_config.json"):
            path = self.folder / "run/model" / name
            path.write_bytes(path.read_bytes()[:-4])
            self.assertIn("so it is exported again", self.train("run").stderr)
            self.assertEqual(read_tree(self.folder), before)

    def test_a_run_outlives_its_output(self):
        self.train("whole")
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        for name, prefix in [("pipe", []), ("closed", ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])]:
            words = [*prefix, *command(0, [], [*TINY, f"output.dir={name}"])]
            subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, stdout=writer, check=True)
            self.assertEqual(read_model(self.folder / name), read_model(self.folder / "whole"))
            self.assertEqual(len(read_metrics(self.folder / name, "step")), 2)

    def test_a_missing_history_draws_a_warning(self):
        self.train("run")
        (self.folder / "run/metrics.jsonl").unlink()
        self.assertIn("metrics.jsonl lacks 2 of the 2 steps", self.train("run", "train.max_steps=3").stderr)
        run = self.start("live")
        (run.folder / "metrics.jsonl").unlink()
        self.assertEqual(run.stop().count("metrics.jsonl has been removed"), 1)

    def test_a_data_file_that_is_overwritten_stops_the_run_at_a_clean_step(self):
        write_small_cifar(self.folder / "cifar")
        for name in [*(f"train/{i % 2}/{i}.jpg" for i in range(8)), "test/0/0.jpg"]:
            (self.folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "images" / name).write_bytes(JPEG)
        for name, data in [("cifar/data_batch_2.bin", bytes(3073)), ("images/train/1/3.jpg", png(bytes(3072)))]:
            source = name.split("/")[0]
            job, whole = [*FILES, f"data.path={source}"], (self.folder / name).read_bytes()
            run = self.start(f"on {source}", *job, ranks=2)
            if source == "cifar":
                with (self.folder / name).open("r+b") as file:
                    file.write(data)
            else:
                (self.folder / "new").write_bytes(data)
                (self.folder / "new").replace(self.folder / name)
            self.assertRegex(run.ended(2), f"{name} has changed since .* is saved after step")
            step = read_metrics(run.folder, "step")[-1]["step"]
            self.assertEqual(saved_steps(run.folder)[-1], step)
            job.append(f"train={{max_steps: {step + 1}, epochs: 100000}}")
            self.assertIn("holds other data", self.train(run.folder, *job, status=2).stderr)
            (self.folder / name).write_bytes(whole)
            self.assertIn(f"resume   after step {step},", self.train(run.folder, *job).stdout)


class Limits(Case):
    def test_a_run_cannot_go_back_to_an_earlier_step(self):
        self.train("run", "train.max_steps=4")
        self.assertIn("is already at step 4", self.train("run", status=2).stderr)
        shutil.rmtree(self.folder / "run/model")
        before = read_tree(self.folder)
        errors = self.train("run", status=2).stderr
        self.assertRegex(errors, "train.max_steps is 2 .* the run in run is already at step 4")
        self.assertEqual(read_tree(self.folder), before)

    def test_a_moved_cosine_is_pointed_out(self):
        job = ["schedule.name=cosine", "train={max_steps: null, epochs: 1}"]
        self.train("run", *job)
        text = self.train("run", *job, "train={epochs: 9, max_steps: 21}").stdout
        said = re.search(r"the schedule has changed, .* from (\S+) at step 20 to (\S+) at step 21", text)
        self.assertTrue(said, text)
        self.assertEqual(
            [*said.groups()], [f"{line['lr']:.3g}" for line in read_metrics(self.folder / "run", "step")[-2:]]
        )
        self.assertEqual(self.train("run", *job, "train={epochs: 9, max_steps: 22}").stdout.count("schedule"), 0)


class Overwriting(Case):
    def test_a_folder_with_no_checkpoint_and_no_model_takes_another_run(self):
        self.assertIn("Try a lower optimizer.lr", self.train("run", "optimizer.lr=1e30", status=1).stderr)
        self.train("run")
        self.assertEqual([line["lr"] for line in read_metrics(self.folder / "run", "step")], [0.001] * 2)

    def test_overwrite_removes_the_run_and_nothing_else(self):
        self.train("wanted", "seed=1", ranks=1)  # on as many threads, so that the bits agree
        self.train("run", "train.max_steps=4")
        notes = [self.folder / "run/notes.txt", self.folder / "run/model/README.md"]
        for path in notes:
            path.write_text("mine")
        before = read_tree(self.folder)
        self.assertIn("--overwrite", self.train("run", "seed=1", status=2).stderr)
        for setting in ("model.init_from=run", "data={source: files, path: nowhere}"):
            self.train("run", setting, words=["--overwrite"], status=2)
        requeued = {"SLURM_RESTART_COUNT": "1"}
        self.train("run", "train.max_steps=4", words=["--overwrite"], environment=requeued)
        self.assertEqual(read_tree(self.folder), before)

        self.train("run", "seed=1", words=["--overwrite"], ranks=1)
        self.assertEqual(read_model(self.folder / "run"), read_model(self.folder / "wanted"))
        self.assertEqual(list_checkpoints(self.folder / "run"), ["step-00000002"])
        self.assertEqual(len(read_metrics(self.folder / "run", "step")), 2)
        self.assertEqual([path.read_text() for path in notes], ["mine"] * 2)

    def test_files_that_are_not_a_run_s_are_protected(self):
        for i, name in enumerate(["config.yaml", "record.json", "metrics.jsonl", "model/model.safetensors"]):
            path = self.folder / str(i) / name
            path.parent.mkdir(parents=True)
            path.write_text("mine")
            self.assertIn("not a run's", self.train(str(i), status=2).stderr)
            self.assertEqual(path.read_text(), "mine")


class Locking(Case):
    def hold(self, path):
        file = path.open("w")
        self.addCleanup(file.close)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write("another boot\nprocess 5 on node9")
        file.flush()

    @contextlib.contextmanager
    def renewing(self, lock):
        dead = threading.Event()

        def renew():
            while not dead.wait(0.05):
                os.utime(lock)

        holder = threading.Thread(target=renew)
        holder.start()
        try:
            yield
        finally:
            dead.set()
            holder.join()

    def test_the_lock_outlasts_a_clean_up_and_overwrite(self):
        run = self.start("run")
        (run.folder / "metrics.jsonl").unlink()
        for words in ([], ["--overwrite"]):
            self.assertIn(
                f"in use by another run (process {run.pid(0)} on", self.train("run", words=words, status=2).stderr
            )
        run.stop()

    def test_another_host_keeps_the_lock_only_while_it_renews_it(self):
        (self.folder / "run").mkdir()
        lock = self.folder / "run/.lock"
        self.hold(lock)
        with self.renewing(lock):
            self.assertIn("in use by another run (process 5 on node9)", self.train("run", status=2).stderr)
        os.utime(lock, (time.time() - 600,) * 2)
        self.train("run")

    def test_a_run_that_has_lost_its_lock_stops(self):
        run = self.start("run")
        self.hold(self.folder / "other lock")
        (self.folder / "other lock").replace(run.folder / ".lock")
        self.assertIn("lock has been removed, or taken over", run.ended(1))
        self.assertTrue((run.folder / ".lock").exists())

    def test_a_file_system_without_locks_takes_one_run_too(self):
        self.need("strace", "true")
        no_locks = ["strace", "-o", os.devnull, "-e", "inject=flock:error=ENOSYS"]
        (self.folder / "run").mkdir()
        lock = self.folder / "run/.lock"
        lock.write_text("another boot\nprocess 5 on node9")
        with self.renewing(lock):
            self.assertIn("in use by another run", self.train("run", prefix=no_locks, status=2).stderr)
            self.assertIn("in use by another run", self.train("run", status=2).stderr)  # as with each host's own
        lock.unlink()
        run = self.start("run")
        run.process.kill()
        run.process.wait()
        self.train("run", words=["--overwrite"], prefix=no_locks)
