#include "lib/data/file_set.hpp"

#include <algorithm>
#include <bit>
#include <filesystem>

#include "lib/base/extent.hpp"
#include "lib/data/on_threads.hpp"

namespace vit {
namespace {

constexpr Index kLowest = std::numeric_limits<Index>::min();  // so that a maximum over the ranks takes another's value
constexpr Index kBlockBytes = Index{4} << 20U;

Checksum checksum_of(const std::vector<Index>& words) { return checksum(std::as_bytes(std::span(words))); }
Index word_of(std::string_view bytes) { return std::bit_cast<Index>(checksum(bytes)); }

}  // namespace

FileSet::FileSet(std::vector<std::string> paths, const World& world)
    : paths_(std::move(paths)), sizes_(paths_.size(), -1), times_(paths_.size(), kLowest) {
  if (paths_.empty()) return;
  const Range own = Range{0, std::ssize(paths_)}.share(world.size(), world.rank());
  for (Index file = own.begin; file < own.end; ++file) {
    const std::optional<FileStamp> stamp = stamp_of(paths_[file]);
    if (!stamp) continue;
    sizes_[file] = stamp->size;
    times_[file] = stamp->modified.time_since_epoch().count();
  }
  world.max(sizes_);
  world.max(times_);
  for (const Index size : sizes_) bytes_ += std::max<Index>(size, 0);
}

// Another host's copy has times of its own, so another time shows a change only in a file that was touched since.
void FileSet::require_unchanged(Index file, const File& opened) const {
  const FileStamp stamp = opened.stamp();
  const bool has_its_time = stamp.modified.time_since_epoch().count() == times_[file];
  if (stamp.size == sizes_[file] && (has_its_time || stamp.touched < listed_ - std::chrono::milliseconds(20))) return;
  throw DataChanged(paths_[file] + " has changed since the job listed it, so nothing more is read from it");
}

Fingerprint FileSet::fingerprint(const World& world, Index threads, const Fingerprint& earlier,
                                 const Visit& visit) const {
  std::vector<Index> words;
  for (std::size_t file = 0; file < paths_.size(); ++file)
    words.insert(words.end(),
                 {word_of(std::filesystem::path(paths_[file]).filename().native()), sizes_[file], times_[file]});
  Index stamps = world.rank() == 0 ? std::bit_cast<Index>(checksum_of(words)) : kLowest;
  world.max({&stamps, 1});  // since a file's name may differ from host to host
  if (!content_)
    content_ =
        std::bit_cast<Checksum>(stamps) == earlier.stamps ? earlier.content : read_content(world, threads, visit);
  return {bytes_, *content_, std::bit_cast<Checksum>(stamps)};
}

Checksum FileSet::read_content(const World& world, Index threads, const Visit& visit) const {
  std::vector<std::pair<Index, Index>> blocks;  // each one's file and offset
  for (Index file = 0; file < std::ssize(paths_); ++file) {
    for (Index offset = 0; offset < sizes_[file]; offset += kBlockBytes) blocks.emplace_back(file, offset);
  }
  std::vector<Index> words(blocks.size(), kLowest);
  const Range own = Range{0, std::ssize(blocks)}.share(world.size(), world.rank());
  world.run_or_fail_on_all_ranks([&] {
    on_threads(own.size(), threads, [&](Index i) {
      const auto [file, offset] = blocks[own.begin + i];
      const Extent whole = Extent::open(paths_[file]);
      const std::string bytes = whole.text({offset, offset + kBlockBytes});
      require_unchanged(file, *whole.file);
      words[own.begin + i] = word_of(bytes);
      if (visit) visit(file, offset, bytes);
    });
  });
  if (!words.empty()) world.max(words);
  words.insert(words.end(), sizes_.begin(), sizes_.end());
  return checksum_of(words);
}

Checksum FileSet::sample() const {
  constexpr Index kMostFiles = 16;
  constexpr Range kStart{0, 65536};
  std::vector<Index> words;
  for (Index file = 0; file < std::ssize(paths_); file += ceil_div(std::ssize(paths_), kMostFiles)) {
    if (sizes_[file] <= 0) continue;
    const Extent whole = Extent::open(paths_[file]);
    words.insert(words.end(), {whole.size(), word_of(whole.text(kStart))});
  }
  return checksum_of(words);
}

}  // namespace vit
