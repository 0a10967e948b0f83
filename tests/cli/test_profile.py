"""--profile's table and trace."""

import json
from collections import Counter

from harness import TINY, Case, read_metrics, read_model

JOB = [*TINY, "train={max_steps: 9, batch_size: 4}", "parallel={tp_size: 2, pp_size: 2, num_microbatches: 2}"]


class Profile(Case):
    def test_it_accounts_for_every_rank_and_changes_nothing(self):
        text = self.vit_train("--profile", ranks=4, settings=[*JOB, "output.dir=run"]).stdout
        for pattern in [
            r"\nmatmul, forward ",
            r"\nall_reduce over tp ",
            r"over 5 steps.* idle in the pipeline",
            "GFLOP/s over 4 ranks",
        ]:
            self.assertRegex(text, pattern)
        spans = [e for e in json.loads((self.folder / "run/trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
        self.assertEqual(
            Counter(span["pid"] for span in spans if span["cat"] == "step"), dict.fromkeys([1, 2, 3, 4], 5)
        )
        sent = Counter()
        for span in spans:
            sent[span["pid"]] += span["args"]["bytes"] if span["cat"] in ("traffic", "pipeline") else 0
        self.assertEqual(max(sent.values()), 5 * read_metrics(self.folder / "run", "step")[0]["comm_bytes"])

        # Multiply-adds of one image: 17 tokens, width 24 and MLP 31. The last block has one query.
        tail = 24 * 24 + 2 * 24 * 31 + 2 * 17 * 24
        blocks = 17 * 24 * 72 + (17 * 24 * 48 + 24 * 24) + (17 + 1) * tail
        flops = 5 * 4 * 2 * (3 * (blocks + 24 * 10) + 2 * 17 * 192 * 24)
        self.assertEqual(sum(span["args"]["flops"] for span in spans), flops)

        self.vit_train(ranks=4, settings=[*JOB, "output.dir=plain"])
        self.assertEqual(read_model(self.folder / "run"), read_model(self.folder / "plain"))
        self.assertFalse((self.folder / "plain/trace.json").exists())

    def test_a_run_of_one_step_has_a_profile_and_other_commands_refuse_it(self):
        self.assertIn("over 1 step:", self.vit_train("--profile", settings=[*TINY, "train.max_steps=1"]).stdout)
        self.assertIn("for training only", self.vit_train("--profile", "describe", status=2).stderr)
