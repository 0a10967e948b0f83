"""How a run meets machines of different kinds, on the emulator."""

import re
import subprocess
import unittest

from gpu_case import IMAGE_BYTES, JOB, TEXT_JOB, GpuCase, read_weights
from harness import ENVIRONMENT, MPIRUN, command, read_metrics


class Choice(GpuCase):
    def test_without_a_usable_gpu_auto_says_why_and_cuda_refuses(self):
        for machine, cause in [
            ({"EMULATED_DRIVER": "0"}, "there is no NVIDIA driver"),
            ({"EMULATED_DRIVER": "11080"}, "the NVIDIA driver is too old: it supports CUDA 11.8"),
            ({"EMULATED_GPUS": "0"}, "no GPU is visible"),
            ({"EMULATED_ARCH": "70"}, "cannot run on the emulated GPU, which is sm_70"),
            ({"EMULATED_MISSING": "cublas_lt"}, "cublas_lt is missing"),
        ]:
            refused = self.run_job(environment=machine, status=2)
            self.assertEqual(refused.stderr.count(cause), 1, refused.stderr)
            self.assertFalse(refused.folder.exists())
            self.assertRegex(self.run_job(device="auto", environment=machine).stdout, f"device +cpu, .*{cause}")

    def test_one_rank_without_a_gpu_moves_all_to_the_cpu(self):
        job = command(0, [], [*JOB, "output.dir=run"])
        words = [*MPIRUN, "-np", "1", *job, ":", "-np", "1", "env", "EMULATED_GPUS=0", *job]
        done = subprocess.run(words, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, check=True)
        self.assertRegex(done.stdout, "device +cpu, .*rank 1: no GPU is visible")

    def test_a_full_gpu_says_what_was_needed_and_what_would_help(self):
        machine = {"EMULATED_MIB": "100", "EMULATED_GPUS": "1"}
        done = self.run_job(ranks=2, environment=machine, status=2)
        self.assertRegex(done.stderr, r"needs 12\d.* MiB on GPU 0 .* for 2 ranks, and 100.* MiB is free.*recompute")


class Traffic(GpuCase):
    def test_eight_ranks_share_one_gpu_or_two(self):
        for gpus, layout in [(1, "tp_mode: 3d, tp_size: 8"), (2, "tp_mode: 2d, tp_size: 4, pp_size: 2")]:
            done = self.run_job(f"parallel={{{layout}}}", ranks=8, environment={"EMULATED_GPUS": str(gpus)})
            self.assertIn(f"up to {8 // gpus} ranks share a GPU", done.stdout)
            self.assert_matches_cpu(done)

    def test_without_nccl_traffic_goes_through_the_host(self):
        done = self.run_job("parallel.sep_size=2", ranks=2, environment={"EMULATED_MISSING": "nccl"})
        self.assertIn("NCCL cannot be loaded", done.stdout)
        self.assert_matches_cpu(done)

    def test_a_profile_copes_with_exchanges_that_carry_nothing(self):
        layout = "parallel={dp_size: 2, sep_size: 2, sep_mode: ring_attn, num_microbatches: 2}"
        done = self.run_job(layout, words=["--profile"], ranks=4)
        self.assertIn("messages over sep", done.stdout)
        self.assert_matches_cpu(done)

    def test_a_lost_peer_ends_the_run(self):
        self.assertIn("NCCL: ", self.run_job(ranks=2, environment={"EMULATED_LINK_FAILS": "1"}, status=1).stderr)


class Work(GpuCase):
    def test_a_steady_step_is_one_graph_with_its_traffic_and_uploads_no_image(self):
        shorter, longer = (self.run_job(f"train.max_steps={steps}", ranks=2).counts for steps in (2, 3))
        added = {kind: longer[kind] - shorter[kind] for kind in longer if longer[kind] != shorter[kind]}
        self.assertLess(added.pop("bytes_up"), IMAGE_BYTES)
        # Each rank uploads the step's state, the targets and the crops, and downloads the totals.
        self.assertEqual(added, {"graph": 2, "copy": 2 * 4, "bytes_down": 2 * 32})
        self.assertGreater(longer["captured_nccl"], 0)
        self.assertNotIn("graph", self.run_job("cuda.graphs=false").counts)

    def test_a_replayed_step_reports_its_own_traffic(self):
        def sent(graphs):
            done = self.run_job("parallel.tp_size=2", f"cuda.graphs={graphs}", ranks=2)
            return [step["comm_bytes"] for step in read_metrics(done.folder, "step")]

        walked = sent("false")
        self.assertEqual(len(set(walked)), 2)
        self.assertEqual(sent("true"), walked)

    def test_the_next_batch_uploads_during_a_step(self):
        def counts(steps):
            return self.run_job("data.augment=[erase]", f"train.max_steps={steps}").counts

        added = counts(3) - counts(2)
        self.assertEqual(added["bytes_up_beside_work"], 2 * IMAGE_BYTES)  # the fourth batch
        self.assertLess(added["bytes_up"] - added["bytes_up_beside_work"], IMAGE_BYTES)

    def test_attention_says_why_cudnn_does_not_take_it(self):
        for settings, machine, reason, warns in [
            (["precision=fp32"], {}, "cuDNN has none in fp32", False),
            (["model.num_attention_heads=2"], {}, "a head's size is not a multiple of 8", False),
            (["cuda.cudnn=false"], {}, "cuda.cudnn is false", False),
            ([], {"EMULATED_ARCH": "75"}, "cuDNN has none before sm_80", False),
            ([], {"EMULATED_MISSING": "cudnn"}, "cuDNN cannot be loaded (cudnn is missing)", True),
            ([], {"EMULATED_CUDNN": "91002"}, "cuDNN's backward needs a multiple of 128 keys", True),
            ([], {"EMULATED_CUDNN": "91001"}, "attention is faulty in cuDNN 9.10.0 and 9.10.1", True),
            ([], {"EMULATED_REFUSES": "cudnn_plans"}, "cuDNN has no kernel for it", True),
        ]:
            with self.subTest(reason):
                done = self.run_job("precision=fp16", "train.max_steps=1", *settings, environment=machine)
                route = f"attention's backward runs on batched matmuls, because {reason}"
                self.assertEqual(done.routes["attention's backward"], {"batched matmuls"})
                self.assertEqual(done.stdout.count(route), 1, done.stdout)
                self.assertEqual(f"warning: {route}" in done.stderr, warns, done.stderr)

    def test_cudnn_takes_every_block_but_the_last_and_the_ring_too(self):
        settings = ["precision=bf16", "train.max_steps=1", "cuda.graphs=false"]
        calls = 3 * (1 + 1 + 3)  # a forward, a backward and three test batches
        self.assertEqual(self.run_job(*settings).counts["cudnn"], calls)
        ring = self.run_job(*settings, "parallel={sep_size: 2, sep_mode: ring_attn}", ranks=2)
        self.assertEqual(ring.counts["cudnn"], 2 * 2 * calls)

    def test_what_cublas_refuses_falls_back_and_says_so(self):
        for refused, matmuls, bias_gradient in [
            ("cublas_first_algorithms", "cuBLASLt", "cuBLASLt's epilogue"),
            ("cublas_epilogues", "cuBLASLt", "a pass of its own"),
            ("cublas_heuristics", "a plain kernel", "a pass of its own"),
            ("cublas_algorithms", "a plain kernel", "a pass of its own"),
        ]:
            with self.subTest(refused):
                done = self.run_job("train.max_steps=3", environment={"EMULATED_REFUSES": refused})
                self.assertEqual(
                    (done.routes["a matmul"], done.routes["a bias gradient"]), ({matmuls}, {bias_gradient})
                )
                self.assertEqual("warning: a matmul runs on" in done.stderr, matmuls != "cuBLASLt")
                self.assert_matches_cpu(done, "train.max_steps=3")

    def test_gelu_is_an_epilogue_where_cublas_computes_our_function(self):
        tanh = ["precision=fp16", "train.max_steps=3", "model={hidden_act: gelu_pytorch_tanh, intermediate_size: 32}"]
        done = self.run_job(*tanh)
        self.assertEqual(done.routes["GELU"] | done.routes["GELU's backward"], {"cuBLASLt's epilogue"})
        self.assert_matches_cpu(done, *tanh, tolerance=32 * 2**-11)
        self.assertEqual(self.run_job(*tanh, "model.hidden_act=gelu").routes["GELU"], {"a pass of its own"})

    def test_a_t4_runs_fp16_and_warns_of_bf16(self):
        machine = {"EMULATED_ARCH": "75"}
        done = self.run_job("precision=fp16", environment=machine)
        self.assert_matches_cpu(done, "precision=fp16", tolerance=32 * 2**-11)
        self.assertNotIn("no faster", done.stderr)
        self.assertIn("no faster than fp32", self.run_job("precision=bf16", environment=machine).stderr)

    def test_only_tf32_rounds_fp32_operands(self):
        self.assertNotEqual(read_weights(self.run_job("precision=tf32").folder), read_weights(self.run_job().folder))


class Autotuning(GpuCase):
    """Only the MLP's matmuls in the first block are large enough to be timed."""

    job = (
        *JOB,
        "model={hidden_size: 64, num_attention_heads: 2, num_hidden_layers: 2, intermediate_size: 2208}",
        "model.hidden_dropout_prob=0",
        "train.max_steps=3",
    )

    def test_the_fastest_offer_and_the_faster_form_of_each_epilogue_are_taken(self):
        fused = self.run_job()
        self.assertGreater(fused.counts["captured_later_offer"], 0)
        self.assertEqual(fused.routes["a bias gradient"], {"cuBLASLt's epilogue"})
        apart = self.run_job(environment={"EMULATED_SLOW": "epilogues"})
        self.assertIn("a bias gradient runs on a pass of its own, because that is faster on this GPU", apart.stdout)
        for done in (fused, apart):
            self.assert_matches_cpu(done)

    def test_ranks_whose_timings_differ_make_the_same_choices(self):
        done = self.run_job(
            "train.batch_size=14", "data.drop_last=true", "train.epochs=3", ranks=2, environment={"EMULATED_DRY": "1"}
        )
        first, second = re.findall(r"captured_later_offer=(\d+)", done.stderr)
        self.assertEqual(first, second)

    def test_a_deterministic_run_times_nothing_and_uses_no_atomics(self):
        for deterministic in (False, True):
            done = self.run_job(
                "precision=bf16", f"cuda.deterministic={deterministic}", environment={"EMULATED_DRY": "1"}
            )
            self.assertEqual((done.counts["timing"] == 0, done.counts["unrepeatable"] == 0), (deterministic,) * 2)


class RealSizes(GpuCase):
    """These only check and count each call."""

    job = (
        *(setting for setting in TEXT_JOB if not setting.startswith("data=")),
        "data={source: generated, drop_last: false}",
        "precision=bf16",
        "cuda.graphs=false",
        "checkpoint.keep=0",
        "train.batch_size=8",
        "model={type: llama, num_hidden_layers: 1, num_key_value_heads: 2, attention_probs_dropout_prob: 0}",
        "model={max_position_embeddings: 1024, vocab_size: 50257}",
    )

    def step(self, **machine):
        one, two = (self.run_job(f"train.max_steps={n}", environment={"EMULATED_DRY": "1"} | machine) for n in (1, 2))
        return two.counts - one.counts

    def test_the_head_takes_thousands_of_rows_or_what_fits_and_grouped_heads_take_one_call(self):
        roomy = self.step()
        self.assertEqual((roomy["matmul"], roomy["cudnn"]), (12 + 3, 2))
        self.assertEqual(self.step(EMULATED_MIB="500")["matmul"], 12 + 3 * 4)

    def test_an_old_cudnn_takes_backward_at_multiples_of_128_keys(self):
        self.assertEqual(self.step(EMULATED_CUDNN="91002")["cudnn"], 2)


if __name__ == "__main__":
    unittest.main()
