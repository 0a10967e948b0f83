"""Ranks that take themselves for different hosts, whose traffic a thread keeps moving.

Renaming a host needs a privilege. Without it all tests here are skipped, and ctest reports the module as skipped.
"""

import subprocess

from harness import ENVIRONMENT, MPIRUN, TINY, Case, command, read_model, read_threads

RENAME = ["unshare", "--uts", "sh", "-c", 'hostname "host$OMPI_COMM_WORLD_RANK" && exec "$@"', "sh"]
JOB = ["model={hidden_size: 96, intermediate_size: 512}", "train.max_steps=4"]


class Hosts(Case):
    def setUp(self):
        super().setUp()
        self.need(*RENAME, "true")

    def test_the_run_is_the_same_to_the_bit(self):
        layouts = ["tp_mode: 2d, tp_size: 2, sharding_size: 2, sharding_stage: 3", "tp_size: 2, num_microbatches: 2"]
        for number, layout in enumerate(layouts):
            settings = [*JOB, f"parallel={{{layout}}}"]
            self.train(f"one{number}", *settings, ranks=4)
            words = [*MPIRUN, "-np", "4", *RENAME, *command(0, [], [*TINY, *settings, f"output.dir=many{number}"])]
            subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True, timeout=120)
            self.assertEqual(read_model(self.folder / f"many{number}"), read_model(self.folder / f"one{number}"))

    def test_the_thread_runs_only_where_mpi_allows_any_thread(self):
        serialized = {"OMPI_MPI_THREAD_LEVEL": "2"}
        for name, environment, wanted in [("multiple", {}, True), ("serialized", serialized, False)]:
            run = self.start(name, prefix=[*MPIRUN, "-np", "2", *RENAME], environment=environment)
            run.ranks = 2
            threads = read_threads(run.pid(0), "comm")
            self.assertEqual("mpi progress\n" in threads, wanted, threads)
            run.stop()
