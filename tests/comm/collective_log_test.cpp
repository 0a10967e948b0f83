#include "lib/comm/collective_log.hpp"

#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

// What a rank would tell rank 0 after these collectives in `tp`, and these messages with it in `pp`.
std::string answer_after(int collectives, int messages) {
  CollectiveLog tp("tp", {0, 1, 2, 3});
  CollectiveLog pp("pp", {0, 4});
  CollectiveLog dp("dp", {1, 5});
  for (int i = 0; i < collectives; ++i) tp.note_collective("any");
  for (int i = 0; i < messages; ++i) pp.note_message(0);
  const Awaiting awaiting(dp.note_collective("reduce"));
  return CollectiveLog::answer(0);
}

TEST_CASE("a hang is explained from the ranks' logs", "[comm]") {
  CollectiveLog tp("tp", {0, 1, 2, 3});
  CollectiveLog pp("pp", {0, 4});
  tp.note_collective("broadcast");
  const Call gather = tp.note_collective("all_gather");
  tp.note_collective("all_reduce");
  const Call exchange = pp.note_message(1);
  std::map<int, std::string> answers{{1, answer_after(1, 0)}, {2, answer_after(2, 0)}, {4, answer_after(0, 1)}};

  const std::string explanation =
      "all_gather number 2 of group tp (ranks 0-3), which is missing ranks 1, 3. Waiting for reduce number 1 of group "
      "dp (ranks 1, 5): rank 1. Not answering, so stopped, stuck or still computing: ranks 3, 5";
  {
    const Awaiting awaiting(gather);
    CHECK(CollectiveLog::explain_hang(0, 6, answers) == explanation);
  }
  CHECK(CollectiveLog::explain_hang(0, 6, answers) == explanation);  // as when the host waits for its GPU

  const Awaiting awaiting(exchange);
  CHECK(CollectiveLog::explain_hang(0, 6, answers)
            .starts_with("an exchange of messages of group pp (ranks 0, 4), which all"));
  answers[4] = answer_after(0, 0);
  CHECK(CollectiveLog::explain_hang(0, 6, answers).find("which is missing rank 4.") != std::string::npos);
}

}  // namespace
}  // namespace vit::test
