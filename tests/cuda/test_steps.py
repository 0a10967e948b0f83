"""Whole runs on a GPU, real or emulated, against one rank on the CPU. Exits with 77 if there is no GPU."""

import os
import re
import subprocess
import sys
import tempfile
import unittest

from gpu_case import DEVICE, TEXT_JOB, GpuCase, read_weights
from harness import TINY, command, read_metrics

DROPOUT = "model.attention_probs_dropout_prob=0.2"


def show(done, *words):
    print("", *re.findall(f"^(?:{'|'.join(words)}) .*", done.stdout, re.MULTILINE), sep="\n", flush=True)


class Routes(GpuCase):
    """The libraries take what they should of a model with aligned sizes, and its steps match the CPU's."""

    def check(self, *settings):
        """Returns the routes, and the major number of the compute capability."""
        sizes = "model={patch_size: 4, hidden_size: 64, num_attention_heads: 2, num_hidden_layers: 2}"
        probe = [sizes, "model.intermediate_size=64", "train.max_steps=3", "precision=fp16", *settings]
        done = self.run_job(*probe)
        show(done, "device", "route")
        self.assertNotIn("slower than it should be", done.stderr)
        self.assertEqual(done.routes["a matmul"], {"cuBLASLt"})
        self.assert_matches_cpu(done, *probe, tolerance=32 * 2**-11)
        return done.routes, int(re.search(r"sm_(\d+)\d", done.stdout)[1])

    def test_cudnn_takes_attention_but_for_the_last_block(self):
        routes, major = self.check()
        for work in ("attention", "attention's backward"):
            self.assertEqual(routes[work], {"cuDNN", "batched matmuls"} if major >= 8 else {"batched matmuls"})

    def test_cudnn_takes_a_stem_and_attention_with_dropout(self):
        routes, major = self.check(
            "model={stem_channels: [8, 8], patch_size: 8, hidden_act: gelu_pytorch_tanh}", DROPOUT
        )
        self.assertEqual(routes["a convolution"], {"cuDNN"})
        self.assertEqual("cuDNN" in routes["attention's backward"], major >= 8)


class LanguageModels(GpuCase):
    """GPT-2 has a tied table and biases, and Llama has grouped key heads. Both have dropout in their attention."""

    job = TEXT_JOB
    families = ("model.type=gpt2", "model={type: llama, num_key_value_heads: 2}")

    def test_layouts_in_fp32(self):
        layouts = [(8, "tp_mode: 3d, tp_size: 8"), (4, "pp_size: 2, sharding_size: 2, sharding_stage: 3")]
        for family, (ranks, layout) in zip(self.families, layouts, strict=True):
            with self.subTest(family):
                self.assert_matches_cpu(self.run_job(family, f"parallel={{{layout}}}", ranks=ranks), family)

    def test_16_bits_stay_on_cudnn(self):
        for family, sep_mode in zip(self.families, ("all_to_all", "ring_attn"), strict=True):
            for ranks in (1, 2):
                with self.subTest(family, ranks=ranks):
                    layout = f"parallel={{sep_size: {ranks}, sep_mode: {sep_mode}}}"
                    done = self.run_job(family, "precision=fp16", layout, ranks=ranks)
                    show(done, "device", "route")
                    fused = not re.search(r"sm_7\d", done.stdout)
                    self.assertEqual(done.routes["attention's backward"], {"cuDNN" if fused else "batched matmuls"})
                    self.assert_matches_cpu(done, family, "precision=fp16", tolerance=32 * 2**-11)


class Decoders(GpuCase):
    job = TEXT_JOB

    def test_experts_follow_a_changing_routing_in_a_graph(self):
        job = ["model={type: qwen3_moe, num_key_value_heads: 2, num_experts: 5, router_aux_loss_coef: 0.1}"]
        self.assert_matches_cpu(self.run_job(*job, "parallel.ep_size=2", ranks=2), *job)

    def test_16_bits_stay_on_the_libraries_with_experts_and_a_window(self):
        """Every token takes all experts, since rounding could change a choice."""
        job = ["model={type: mixtral, intermediate_size: 24, num_experts: 2, sliding_window: 6}", "precision=fp16"]
        done = self.run_job(*job, "parallel={sep_size: 2, sep_mode: ring_attn}", ranks=2)
        show(done, "device", "route")
        fused = not re.search(r"sm_7\d", done.stdout)
        self.assertEqual(done.routes["a grouped matmul"], {"CUTLASS" if fused else "a plain kernel"})
        self.assertEqual(done.routes["attention's backward"], {"cuDNN" if fused else "batched matmuls"})
        self.assert_matches_cpu(done, *job, tolerance=32 * 2**-11)

    def test_an_adapter_and_what_it_writes(self):
        base = self.on_cpu("model.type=gpt2") / "model"
        job = [f"model.init_from={base}", "lora={r: 4, dropout: 0.1}", "train={sample_prompts: 2, sample_tokens: 4}"]
        done = self.run_job(*job, "parallel.tp_size=2", ranks=2)
        self.assert_matches_cpu(done, *job)
        ours, theirs = (read_metrics(folder, "eval")[-1]["samples"] for folder in (done.folder, self.on_cpu(*job)))
        self.assertEqual(ours, theirs)


class FineTuning(GpuCase):
    def test_dinov2_with_muon_frozen_layers_and_class_weights(self):
        job = [
            "model={type: dinov2, hidden_size: 24, intermediate_size: 48, freeze_layers: 1}",
            "optimizer={name: muon, eps: 0.001}",
            "train={max_steps: 3, class_weights: balanced}",
        ]
        self.assert_matches_cpu(self.run_job(*job), *job)


class NcclOnOneCard(GpuCase):
    """Ranks with different NCCL_HOSTIDs pass for different hosts, so NCCL connects them over the loopback device."""

    def test_collectives_and_messages_in_graphs(self):
        host_for_each_rank = ["sh", "-c", 'NCCL_HOSTID="host$OMPI_COMM_WORLD_RANK" exec "$@"', "sh"]
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        machine = {"CUDA_VISIBLE_DEVICES": card, "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
        for ranks, layout in [
            (2, "sharding_size: 2, sharding_stage: 3"),
            (2, "pp_size: 2, num_microbatches: 3"),
            (4, "tp_mode: 2d, tp_size: 4"),
        ]:
            with self.subTest(layout):
                done = self.run_job(
                    f"parallel={{{layout}}}", ranks=ranks, environment=machine, wrapper=host_for_each_rank
                )
                show(done, "device")
                self.assertIn(", graphs, NCCL", done.stdout)
                self.assert_matches_cpu(done)


class Steps(GpuCase):
    def check(self, layouts, *settings, **options):
        for ranks, layout in layouts:
            with self.subTest(layout, settings=settings):
                done = self.run_job(*settings, f"parallel={{{layout}}}", ranks=ranks)
                show(done, "device")
                self.assert_matches_cpu(done, *settings, **options)

    def test_every_tensor_mode(self):
        modes = [(2, "1d"), (6, "2d"), (8, "2.5d"), (8, "3d")]
        self.check([(0, ""), *((ranks, f"tp_mode: {mode}, tp_size: {ranks}") for ranks, mode in modes)], DROPOUT)

    def test_pipelines_zero_and_split_tokens(self):
        layouts = [
            (2, "pp_size: 2, num_microbatches: 3"),  # two GPUs are enough for these to use NCCL
            (2, "sep_size: 2, sep_mode: ring_attn"),
            (6, "pp_size: 3, num_microbatches: 4, tp_mode: 2d, tp_size: 2"),
            (4, "pp_size: 2, num_microbatches: 3, pp_schedule: interleaved, virtual_pp_size: 2, sharding_size: 2"),
            (6, "pp_size: 2, num_microbatches: 2, pp_schedule: zero_bubble, sharding_size: 3, sharding_stage: 3"),
            (6, "sep_size: 3, sep_mode: ring_attn, tp_size: 2, sequence_parallel: true, recompute: true"),
        ]
        self.check(layouts, DROPOUT)

    def test_mixed_images_and_their_two_labels(self):
        self.check([(2, "tp_size: 2")], "data.augment=[crop, flip, rand_augment, erase, mixup, cutmix]")

    def test_a_convolutional_stem(self):
        layouts = [(0, ""), (4, "tp_mode: 2d, tp_size: 4, conv_strategy: RS0 = RS1 x S1S0")]
        self.check(layouts, "model.stem_channels=[4, 5]")

    def test_adamw(self):
        """With a small eps, Adam would blow up the rounding in a gradient that is zero, such as a key's bias."""
        self.check([(2, "dp_size: 2")], "optimizer={name: adamw, lr: 0.003, eps: 1.0e-3, momentum: 0}")

    def test_stochastic_depth_and_the_weight_average(self):
        layouts = [(0, ""), (2, "sharding_size: 2, sharding_stage: 2")]
        self.check(layouts, "model.drop_path_rate=0.4", "train.weight_average=0.7")

    def test_reduced_precision(self):
        """The tolerance is 32 roundings of an operand."""
        layouts = [(0, ""), (4, "tp_size: 2, sep_size: 2"), (2, "sep_size: 2, sep_mode: ring_attn")]
        self.check(layouts, "precision=bf16", tolerance=32 * 2**-8)
        self.check([(4, "tp_mode: 2d, tp_size: 4")], "precision=fp16", tolerance=32 * 2**-11)
        self.check([(0, "")], "precision=tf32", tolerance=32 * 2**-11)

    def test_a_run_moves_between_the_cpu_and_the_gpu(self):
        legs = [("cpu", 3, ""), (DEVICE, 6, "sharding_size: 2, sharding_stage: 3"), ("cpu", 8, "tp_size: 2")]
        for device, last_step, layout in legs:
            settings = [f"parallel={{{layout}}}", f"train.max_steps={last_step}"]
            done = self.run_job(*settings, device=device, name="moved", ranks=2)
        self.assertIn("after step 6", done.stdout)
        self.assert_matches_cpu(done)

    def test_a_deterministic_run_repeats_to_the_bit_with_graphs_and_without(self):
        cudas = [f"cuda={{deterministic: true, graphs: {graphs}}}" for graphs in ("true", "true", "false")]
        runs = [self.run_job("precision=bf16", cuda) for cuda in cudas]
        for run in runs[1:]:
            self.assertEqual(read_weights(run.folder), read_weights(runs[0].folder))


def why_no_gpu():
    with tempfile.TemporaryDirectory() as folder:
        words = command(0, ["verify"], [*TINY, "train.batch_size=1", f"device={DEVICE}"])
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode == 2 and "device is cuda" in done.stderr else None


if __name__ == "__main__":
    if cause := why_no_gpu():
        print("skipped:", cause)
        sys.exit(77)
    unittest.main()
