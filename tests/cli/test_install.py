"""`cmake --install` and the Debian package. scripts/dev/check_install.sh goes further, and installs them for real."""

import os
import shutil
import subprocess

from harness import BINARY, ENVIRONMENT, ROOT, TINY, Case, read_metrics

CARRIED = {
    "share/vit_train": [
        "configs/**/*.yaml",
        "configs/schema.json",
        "scripts/download_*.sh",
        "scripts/conversations.py",
        "scripts/tokenize_text.py",
        "scripts/slurm/?pu_*.sh",
    ],
    "share/doc/vit-train": ["README.md", "docs/**/*.*"],
}


class Installing(Case):
    def shell(self, *words, environment=None):
        options = {"cwd": self.folder, "env": ENVIRONMENT | (environment or {}), "stdin": subprocess.DEVNULL}
        done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def assert_complete(self, prefix):
        for folder, patterns in CARRIED.items():
            for pattern in patterns:
                found, wanted = ({p.relative_to(top) for p in top.glob(pattern)} for top in (prefix / folder, ROOT))
                self.assertTrue(wanted and found == wanted, pattern)
        self.assertTrue(os.access(prefix / "bin/tokenize_text.py", os.X_OK))
        self.assertEqual(self.shell(prefix / "bin/vit_train", "keys"), self.vit_train("keys").stdout)

    def test_an_installed_batch_script_trains_from_any_folder(self):
        prefix = self.folder / "my prefix"
        self.shell("cmake", "--install", BINARY.parent, "--prefix", prefix.name)
        self.assert_complete(prefix)
        share = prefix / "share/vit_train"
        spooled = shutil.copy(share / "scripts/slurm/cpu_one_node.sh", self.folder / "slurm_script")  # as sbatch does
        words = [spooled, "--config", share / "configs/small.yaml", *(f"--set={setting}" for setting in TINY)]
        batch = {"SLURM_NTASKS": "2", "VIT_TRAIN": "", "OMPI_MCA_rmaps_base_oversubscribe": "1"}
        self.assertIn("2 ranks", self.shell(*words, environment=batch))
        self.assertEqual(len(read_metrics(self.folder / "runs/small", "step")), 2)

        (self.folder / "data/cifar-10-batches-bin").mkdir(parents=True)
        said = self.shell(share / "scripts/download_cifar10.sh", environment={"CIFAR10_URL": "file:///nonexistent"})
        self.assertRegex(said, "^data/cifar-10-batches-bin is already there")

    def test_the_package_needs_mpi_and_nothing_of_nvidia(self):
        if shutil.which("dpkg-shlibdeps") is None or "CONDA_PREFIX" in os.environ:
            self.skipTest("needs dpkg-dev, and a build on Debian's libraries")
        self.shell("cpack", "--config", BINARY.parent / "CPackConfig.cmake", "-B", self.folder)
        (package,) = self.folder.glob("vit-train_*.deb")
        depends = self.shell("dpkg-deb", "--field", package, "Depends")
        for name in ("openmpi-bin", "libopenmpi", "libdnnl", "libyaml-cpp"):
            self.assertIn(name, depends)
        self.assertNotRegex(depends, "cuda|cublas|cudnn|nccl|nvidia")
        self.shell("dpkg-deb", "--extract", package, "root")
        self.assert_complete(self.folder / "root/usr")
        scripts = self.folder / "root/usr/share/vit_train/scripts/slurm"
        self.assertIn('exec "/usr/share/vit_train/scripts/slurm/run.sh"', (scripts / "gpu_many_nodes.sh").read_text())
        self.assertIn('"/usr/bin/vit_train"', (scripts / "run.sh").read_text())
