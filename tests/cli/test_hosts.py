"""Ranks that take themselves for different hosts, whose traffic a thread keeps moving."""

import subprocess

from harness import ENVIRONMENT, MPIRUN, TINY, Case, command, read_model

RENAME = ["unshare", "--uts", "sh", "-c", 'hostname "host$OMPI_COMM_WORLD_RANK" && exec "$@"', "sh"]
JOB = ["model={hidden_size: 96, intermediate_size: 512}", "train.max_steps=4"]


class Hosts(Case):
    def test_the_run_is_the_same_to_the_bit(self):
        if subprocess.run([*RENAME, "true"], capture_output=True, check=False).returncode != 0:
            self.skipTest("needs the right to rename a host")
        layouts = ["tp_mode: 2d, tp_size: 2, sharding_size: 2, sharding_stage: 3", "tp_size: 2, num_microbatches: 2"]
        for number, layout in enumerate(layouts):
            settings = [*JOB, f"parallel={{{layout}}}"]
            self.train(f"one{number}", *settings, ranks=4)
            words = [*MPIRUN, "-np", "4", *RENAME, *command(0, [], [*TINY, *settings, f"output.dir=many{number}"])]
            subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True, timeout=120)
            self.assertEqual(read_model(self.folder / f"many{number}"), read_model(self.folder / f"one{number}"))
