"""OpenMP's settings, containers, launchers and batch scripts."""

import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

from harness import BINARY, ENVIRONMENT, MPIRUN, ROOT, TINY, Case, read_metrics, read_threads
from test_images import JPEG
from test_saving import SLOW_EVALUATION


def threads_in(text):
    return int(re.search(r"^device .* (\d+) threads?", text, re.MULTILINE)[1])


class Threads(Case):
    def need_two_cpus(self):
        if len(os.sched_getaffinity(0)) < 2:
            self.skipTest("needs two CPUs")

    def test_results_are_right_when_openmp_grants_fewer_threads(self):
        job = ["model={patch_size: 4, hidden_size: 256, intermediate_size: 512}", "device=cpu"]
        job += ["train={batch_size: 16, max_steps: 1}", "data.max_test_images=16"]

        def run(name, environment):
            threads = threads_in(self.train(name, *job, environment=environment).stdout)
            (step,), (score,) = (read_metrics(self.folder / name, event) for event in ("step", "eval"))
            return threads, [step["loss"], step["grad_norm"], score["loss"]]

        _, wanted = run("one", {"OMP_NUM_THREADS": "1"})
        for name, value, granted in [
            ("OMP_THREAD_LIMIT", "1", 1),
            ("OMP_THREAD_LIMIT", "3", 3),
            ("OMP_MAX_ACTIVE_LEVELS", "0", 1),
            ("OMP_DYNAMIC", "true", 4),
        ]:
            with self.subTest(f"{name}={value}"):
                threads, figures = run(name + value, {"OMP_NUM_THREADS": "4", name: value})
                for got, right in zip(figures, wanted, strict=True):
                    self.assertLess(abs(got / right - 1), 1e-3)
                self.assertEqual(threads, granted)

    def test_openmp_s_binding_does_not_pile_the_ranks_on_one_cpu(self):
        self.need_two_cpus()
        own = re.search("Cpus_allowed_list:.*", Path("/proc/self/status").read_text())[0]
        for name, value in [("OMP_PROC_BIND", "true"), ("OMP_PLACES", "threads")]:
            run = self.start(
                name, "device=cpu", prefix=[*MPIRUN, "-np", "2", "--bind-to", "none"], environment={name: value}
            )
            run.ranks = 2
            statuses = read_threads(run.pid(0), "status") + read_threads(run.pid(1), "status")
            self.assertEqual({re.search("Cpus_allowed_list:.*", status)[0] for status in statuses}, {own})
            run.stop()

    def test_threads_follow_a_control_group_s_quota(self):
        self.need_two_cpus()
        self.need("unshare", "--mount", "mount", "--bind", str(self.folder), "/sys/fs/cgroup")
        (self.folder / "cpu.max").write_text("150000 100000\n")
        contained = ["unshare", "--mount", "sh", "-c", 'mount --bind . /sys/fs/cgroup && exec "$@"', "sh"]
        self.assertEqual(threads_in(self.train("run", "device=cpu", prefix=contained).stdout), 1)

    def test_a_thread_that_cannot_start_is_named_as_such(self):
        if resource.getrlimit(resource.RLIMIT_STACK)[1] != resource.RLIM_INFINITY:
            self.skipTest("needs to raise the limit on a stack")
        no_room_for_a_stack = ["bash", "-c", 'ulimit -s 4000000 -v 3000000 && exec "$@"', "-"]
        done = self.train(
            "run", "device=cpu", prefix=no_room_for_a_stack, environment={"OMP_NUM_THREADS": "1"}, status=2
        )
        self.assertIn("cannot start a thread, because of ulimit", done.stderr)


class Launchers(Case):
    def test_commands_without_ranks_do_not_start_mpi(self):
        self.train("run")
        broken = {"OMPI_MCA_pml": "missing"}
        self.assertNotIn("mesh", self.train("other", ranks=2, environment=broken, status=1).stdout)
        for words, text in [
            (["--help"], "Exit status:"),
            (["keys"], '"seed"'),
            (["describe"], "mesh "),
            (["plan", "--ranks", 1], "machine  "),
            (["report", "run"], "the report of"),
        ]:
            self.assertEqual(self.vit_train(*words, ranks=2, environment=broken).stdout.count(text), 1, words)

    def test_another_mpi_s_launcher_is_refused(self):
        first, last = (self.train("run", environment={"PMI_SIZE": "4", "PMI_RANK": rank}, status=2) for rank in "03")
        self.assertIn("the launcher counts 4 ranks, but MPI counts 1", first.stderr)
        self.assertEqual(last.stderr, "")
        self.assertEqual(os.listdir(self.folder), [])
        daemons = {"PMI_SIZE": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "4"}
        self.train("run", ranks=2, environment=daemons)

    def test_a_folder_of_images_is_listed_once_for_all_ranks(self):
        self.need("strace", "true")
        for name in [*(f"train/{i % 2}/{i}.jpg" for i in range(40)), "test/0/0.jpg"]:
            (self.folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "data" / name).write_bytes(JPEG)
        job = ["data={source: files, path: data}", "train.batch_size=3"]
        self.train("run", *job, prefix=[*MPIRUN, "-np", "3", "strace", "-ff", "-o", "calls", "-e", "trace=%file"])
        calls = "".join(path.read_text() for path in self.folder.glob("calls.*"))
        self.assertEqual(len(re.findall(r'"data/train/1/", .*O_DIRECTORY', calls)), 1)
        self.assertEqual(len(re.findall(r'stat\w*\(.*"data/train/\d/\d+\.jpg"', calls)), 40)


class BatchScript(Case):
    """run.sh, with a stand-in for scontrol."""

    def setUp(self):
        super().setUp()
        (self.folder / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
        (self.folder / "scontrol").chmod(0o755)
        self.batch = {"PATH": f"{self.folder}:{os.environ['PATH']}", "VIT_TRAIN": str(BINARY), "SLURM_JOB_ID": "7"}
        self.batch |= {"SLURM_NTASKS": "1", "OMPI_MCA_rmaps_base_oversubscribe": "1"}

    def submit(self, *settings):
        words = [ROOT / "scripts/slurm/run.sh", "mpirun", *(f"--set={setting}" for setting in [*TINY, *settings])]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        job = subprocess.Popen(words, cwd=self.folder, env=ENVIRONMENT | self.batch, text=True, **pipes)
        self.addCleanup(job.__exit__, None, None, None)
        self.addCleanup(job.terminate)
        return job

    def warn_after(self, sign, *settings):
        """Sends SLURM's warning once the job has printed `sign`, and returns what it prints then."""
        job = self.submit(*settings)
        self.assertTrue(any(sign in line for line in job.stdout))
        job.send_signal(signal.SIGUSR1)
        return job.stdout.read()

    def test_a_job_is_requeued_only_after_saving_new_steps(self):
        self.assertIn("scontrol requeue 7", self.warn_after("step 1/", *SLOW_EVALUATION))
        self.assertRegex(self.warn_after("resume ", *SLOW_EVALUATION), r"(?s)saved earlier.*not requeueing job 7")
        said = self.warn_after("step 1/", "train={max_steps: null, epochs: 1000}", "checkpoint.keep=0", "output.dir=b")
        self.assertIn("not requeueing job 7", said)
        self.assertNotIn("scontrol", said)

    def test_ranks_are_counted_without_slurm_ntasks(self):
        del self.batch["SLURM_NTASKS"]
        self.batch |= {"SLURM_NTASKS_PER_NODE": "3", "SLURM_JOB_NUM_NODES": "1"}
        self.assertIn("done in", self.submit("output.dir=run").stdout.read())
        self.assertEqual(len(json.loads((self.folder / "run/ranks.json").read_text())["ranks"]), 3)
