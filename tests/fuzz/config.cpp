// A config file is refused, or gives a config that can be written and loaded again unchanged.
#include "lib/models/load_config.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {

std::vector<std::string> seeds() {
  return {
      load_config(std::nullopt, {}).to_yaml(),
      "model: {type: llama, num_key_value_heads: 2, head_dim: 6, rope_factor: 8, tie_word_embeddings: true}\n",
      "model:\n  type: gpt2\n  vocab_size: 101\n  embedding_dropout_prob: 0\ndata:\n  sequence_length: 7\n",
      "\xEF\xBB\xBF---\r\nmodel:\r\nseed: &n 3\r\ntrain:\r\n  epochs: *n # three\r\n...\r\n",
      "parallel: {tp_mode: 2P5D, topo_order: [mp, dp]}\ndata:\n  augment:\n  - flip\n  path: \"~/a \\u00e9\"\n",
      "x-a: &a {epochs: 1_0}\nb: &b {<<: *a, max_steps: !!int 2}\ntrain:\n  <<: [*a, *b]\noutput:\n  dir: >\n    a\n",
      std::string("\xFF\xFE#\0\x3D\xD8\0\xDE\n\0s\0e\0e\0d\0:\0 \0"
                  "7\0",
                  24)};
}

void try_input(const std::string& bytes) {
  static const test::TempFolder folder;
  const std::string written = load_config(folder.write("run.yaml", bytes), {}).to_yaml();
  std::string again;
  const std::string error =
      test::input_error([&] { again = load_config(folder.write("run.yaml", written), {}).to_yaml(); });
  require(again == written, "a written config loads to the same config; " + error);
}

}  // namespace vit::fuzz
