#include "lib/data/tokens/stream.hpp"

#include <fmt/format.h>

#include <array>
#include <mutex>

#include "kernels/random.hpp"
#include "lib/base/error.hpp"

namespace vit {
namespace {

// Files are read and not mapped: the resident size stays flat, and a file that shrinks is an error and no SIGBUS.
class JoinedFiles final : public TokenSource {
 public:
  JoinedFiles(std::vector<TokenFile> files, std::shared_ptr<const FileSet> listed)
      : files_(std::move(files)), listed_(std::move(listed)) {
    for (const TokenFile& file : files_) starts_.push_back(starts_.back() + file.tokens);
  }

  Index size() const { return starts_.back(); }

  void read(Index first, std::span<Index> into, Field field) const override {
    while (!into.empty()) {
      const Index file = file_at(first);
      const Index count = std::min(std::ssize(into), starts_[file + 1] - first);
      const std::shared_ptr<const File> opened = open(file);
      files_[file].read(*opened, first - starts_[file], into.first(count), field);
      if (listed_)
        listed_->require_unchanged(
            std::ranges::lower_bound(listed_->paths(), opened->path()) - listed_->paths().begin(), *opened);
      first += count;
      into = into.subspan(count);
    }
  }

  std::string place(Index position) const override {
    const Index file = file_at(position);
    const Index token = position - starts_[file];
    return fmt::format("{}: token {}, at byte {},", files_[file].path, token, files_[file].byte_of(token));
  }

 private:
  static constexpr Index kMostOpen = 32;

  Index file_at(Index position) const { return std::ranges::upper_bound(starts_, position) - starts_.begin() - 1; }

  std::shared_ptr<const File> open(Index file) const {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const File>& slot = open_[file % kMostOpen];
    if (!slot || slot->path() != files_[file].path) slot = std::make_shared<const File>(File::open(files_[file].path));
    return slot;
  }

  std::vector<TokenFile> files_;
  std::shared_ptr<const FileSet> listed_;
  std::vector<Index> starts_{0};  // each file's first position, and then the end
  mutable std::mutex mutex_;      // for the one below
  mutable std::array<std::shared_ptr<const File>, kMostOpen> open_;
};

// At most 256 tokens occur, so that a few steps learn them. They are spread out, so that every rank's rows have some.
class Counting final : public TokenSource {
 public:
  explicit Counting(Index vocabulary) : vocabulary_(vocabulary), letters_(std::min<Index>(vocabulary, 256)) {}

  void read(Index first, std::span<Index> into, Field /*field*/) const override {
    for (Index position = first; Index & token : into) {
      const Index start = pick(kStarts.draw(0, position / kRun)[0], letters_);
      token = (start + position++ % kRun) % letters_ * vocabulary_ / letters_;
    }
  }

  std::string place(Index position) const override { return fmt::format("generated token {}", position); }

 private:
  static constexpr Index kRun = 23;
  static constexpr RandomStream kStarts{0, Purpose::generated_image, 3};

  Index vocabulary_;
  Index letters_;
};

}  // namespace

void TokenStream::read(Index first, std::span<Index> into, const Vocabulary& vocabulary) const {
  source->read(range.begin + first, into, Field::token);
  const auto outside = std::ranges::find_if(into, [&](Index token) { return token < 0 || token >= vocabulary.size; });
  if (outside == into.end()) return;
  throw InputError(fmt::format("{} is {}, which is outside the vocabulary; {}",
                               source->place(range.begin + first + (outside - into.begin())), *outside,
                               vocabulary.cause));
}

TokenStream join_files(std::vector<TokenFile> files, std::shared_ptr<const FileSet> listed) {
  const auto source = std::make_shared<JoinedFiles>(std::move(files), std::move(listed));
  return {source, {0, source->size()}};
}

TokenStream generate_tokens(Index vocabulary, Index count) {
  return {std::make_shared<Counting>(vocabulary), {0, count}};
}

}  // namespace vit
