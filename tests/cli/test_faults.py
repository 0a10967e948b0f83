"""Signals, failures and hangs."""

import os
import re
import resource
import signal
import subprocess

from harness import (
    ENVIRONMENT,
    TINY,
    Case,
    command,
    list_checkpoints,
    read_metrics,
    read_model,
    read_tree,
    write_small_cifar,
)

FILES = ["data={source: files, path: data}", "train.batch_size=4"]


def errors_in(text):
    return re.findall(r"^error: .*", text, re.MULTILINE)


class Faults(Case):
    def assert_continues(self, name, step):
        done = self.train(name, f"train={{max_steps: {step + 2}, epochs: 100000}}")
        self.assertIn(f"resume   after step {step},", done.stdout)
        self.assertNotIn("warning", done.stderr)
        self.assertEqual([line["step"] for line in read_metrics(self.folder / name, "step")], [*range(1, step + 3)])
        evaluated = [line["step"] for line in read_metrics(self.folder / name, "eval")]
        self.assertEqual(evaluated, [*range(20, step + 2, 20), step + 2])

    def test_a_signal_at_any_rank_saves_and_stops(self):
        for name, ranks, target in [("USR1", 3, "mpirun"), ("TERM", 3, 2), ("INT", 0, 0)]:
            run = self.start(name, *(["parallel.tp_size=3"] if ranks else []), ranks=ranks)
            os.kill(run.process.pid if target == "mpirun" else run.pid(target), getattr(signal, "SIG" + name))
            text = run.ended(3)
            step = read_metrics(run.folder, "step")[-1]["step"]
            self.assertEqual(text.count(f"stopped on {name} after step {step},"), 1, text)
            self.assertFalse((run.folder / "model").exists())
            self.assert_continues(name, step)

    def test_ctrl_c_gives_up_the_step_in_hand_and_saves_the_one_before(self):
        job = ["model={patch_size: 2}", "train={batch_size: 200, weight_average: 0.5}", "data.max_test_images=2"]
        job += ["parallel={pp_size: 2, num_microbatches: 20}", "precision=fp16", "optimizer.name=muon", "device=cpu"]
        run = self.start("run", *job, ranks=2)
        os.kill(run.pid(0), signal.SIGSTOP)  # so that the next step cannot end first
        os.kill(run.pid(1), signal.SIGINT)
        steps = run.lines()
        os.kill(run.pid(0), signal.SIGCONT)
        self.assertIn(f"stopped on INT after step {steps}, which is saved", run.ended(3))
        for name in ("run", "whole"):
            self.train(name, *job, f"train.max_steps={steps + 1}", ranks=2)
        self.assertEqual(read_model(self.folder / "run"), read_model(self.folder / "whole"))

    def test_two_live_runs_cannot_share_a_folder(self):
        first = self.start("run")
        self.assertIn("in use by another run", self.train("run", status=2).stderr)
        first.process.terminate()
        first.ended(3)
        self.assert_continues("run", read_metrics(first.folder, "step")[-1]["step"])

    def test_a_full_disk_keeps_the_last_checkpoint(self):
        for rank, room, message in [(1, 20000, r"rank 1: .*part-00001.bin"), (0, 1, r"run-0/")]:
            run = self.start(f"run-{rank}", "checkpoint={every_steps: 2, keep: 1}", ranks=2)
            run.wait_until(lambda run=run: any(run.folder.glob("checkpoints/step-????????")))
            resource.prlimit(run.pid(rank), resource.RLIMIT_FSIZE, (room, room))
            (error,) = errors_in(run.ended(1))
            self.assertRegex(error, message + ".*: cannot write: File too large")
            whole = [name for name in list_checkpoints(run.folder) if "." not in name]
            self.assert_continues(f"run-{rank}", int(whole[-1].removeprefix("step-")))
            self.assertEqual(list(run.folder.glob("checkpoints/*.partial")), [])

    def test_a_read_only_folder_is_refused_at_the_start(self):
        as_a_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
        self.train("run")
        before = read_tree(self.folder / "run/checkpoints")
        for path in (self.folder / "run", self.folder / "run/checkpoints"):
            path.chmod(0o555)
            self.assertIn(
                "Permission denied", self.train("run", "train.max_steps=4", prefix=as_a_user, status=2).stderr
            )
            path.chmod(0o755)
        self.assertEqual(read_tree(self.folder / "run/checkpoints"), before)
        self.assertIn("resume   after step 2,", self.train("run", "train.max_steps=4").stdout)

    def test_a_failure_on_several_ranks_ends_all_with_one_message(self):
        write_small_cifar(self.folder / "data")
        run = self.start("run", *FILES, "parallel.pp_size=2", "device=cpu", ranks=4)  # a GPU would hold the images
        for file in self.folder.glob("data/*"):
            file.write_bytes(b"")
        (error,) = errors_in(run.ended(2))
        self.assertRegex(error, r"data/\w+\d?.bin(: the file is cut short| has changed)")

    def test_the_watchdog_names_the_call_the_group_and_the_missing_rank(self):
        run = self.start("run", "parallel={tp_size: 2, pp_size: 2, timeout_seconds: 3}", ranks=4)
        os.kill(run.pid(2), signal.SIGSTOP)
        (error,) = errors_in(run.ended(1))
        call = r"(\w+ number [\d,]+|an exchange of messages) of group (pp|tp|pp\+tp|world) \(ranks \d[^)]+\), which "
        self.assertRegex(error, r"waited 3 s, which is parallel.timeout_seconds, for " + call)
        self.assertRegex(error, r"Not answering.*: rank 2$")

    def test_ranks_that_do_not_see_the_same_files_refuse_to_start(self):
        def launch(setting):
            first, second = command(1, [], [*TINY, *FILES]), command(1, [], [*TINY, *FILES, setting])
            words = [*first, ":", *second[2:]]
            done = subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)
            self.assertEqual(done.returncode, 2)
            return done.stderr

        write_small_cifar(self.folder / "data")
        write_small_cifar(self.folder / "other", salt=1)
        self.assertIn("rank 1: this rank and rank 0 have read different data", launch("data.path=other"))
        self.assertFalse((self.folder / "runs").exists())
        self.assertIn("all hosts must share output.dir", launch("output.dir=elsewhere"))

    def test_slurm_and_mpi_must_count_alike(self):
        step = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "0"}
        for environment, ranks in [(step, 0), ({"SLURM_NTASKS": "4"}, 0), (step, 1)]:
            done = self.train("run", ranks=ranks, environment=environment, status=2)
            self.assertIn("SLURM counts 4 tasks, but MPI counts 1", done.stderr)
        self.assertEqual(self.train("run", environment=step | {"SLURM_PROCID": "3"}, status=2).stderr, "")
        self.assertEqual(os.listdir(self.folder), [])
        self.vit_train("describe", environment=step)
        self.train("one_task", environment=step | {"SLURM_STEP_NUM_TASKS": "1"})
        self.train("daemons", ranks=2, environment=step | {"SLURM_STEP_NUM_NODES": "4"})
