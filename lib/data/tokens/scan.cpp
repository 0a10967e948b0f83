#include "lib/data/tokens/scan.hpp"

#include <mutex>

namespace vit {
namespace {

void check_indexes(const std::vector<TokenFile>& files, const World& world) {
  Range all;
  for (const TokenFile& file : files) all.end += file.sequences;
  const Range share = all.share(world.size(), world.rank());
  Range own;
  for (const TokenFile& file : files) {
    own = {own.end, own.end + file.sequences};
    check_index(file, own.overlap(share).relative_to(own));
  }
}

// Reading the tokens of these bytes as a batch does names the first one that is outside the vocabulary.
void read_again(const TokenFile& file, Range bytes, const Vocabulary& vocabulary) {
  const Index first = std::max<Index>(bytes.begin - file.offset, 0) / file.width;
  std::vector<Index> tokens(std::min(file.tokens, (bytes.end - file.offset) / file.width) - first);
  join_files({file}).read(first, tokens, vocabulary);
}

}  // namespace

Index scan_tokens(const std::vector<TokenFile>& files, const FileSet& set, const Vocabulary& vocabulary,
                  const World& world, Index threads) {
  world.run_or_fail_on_all_ranks([&] { check_indexes(files, world); });
  Index largest = 0;
  std::mutex mutex;
  set.fingerprint(world, threads, {}, [&](Index number, Index offset, std::string_view bytes) {
    const TokenFile& file = files[number];
    if (is_text_file(file.path)) file.require_utf8(offset, bytes);
    const Index token = file.largest_token(offset, bytes);
    if (token >= vocabulary.size) read_again(file, {offset, offset + std::ssize(bytes)}, vocabulary);
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, token);
  });
  world.max({&largest, 1});
  return largest;
}

}  // namespace vit
