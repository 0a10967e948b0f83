#include "lib/data/images/image_files.hpp"

#include <atomic>
#include <bit>

#include "lib/data/images/image.hpp"

namespace vit {
namespace {

using Clock = std::chrono::system_clock;

constexpr Index kUnknown = std::numeric_limits<Index>::min();

// Another image nearly always compresses to another size, so the fingerprint has the contents of few files.
constexpr Index kMostSampled = 1024;
constexpr Index kSampledBytes = 65536;
constexpr Index kMostReadByAll = 16;  // of those, so that a host with another copy of the folder is noticed

Checksum sample(const std::string& path) { return checksum(Extent::open(path).text({0, kSampledBytes})); }

class ImageFiles final : public Dataset {
 public:
  ImageFiles(ImageList list, const Config& config, const World& world)
      : image_size_(config.model.image_size),
        resample_(config.data.resample),
        list_(std::move(list)),
        stride_(std::max<Index>(1, ceil_div(size(), kMostSampled))),
        sizes_(size(), kUnknown),
        times_(size(), kUnknown),
        samples_(ceil_div(size(), stride_), kUnknown) {
    world.together([&] { look_up(Range{0, size()}.share(world.size(), world.rank())); });
    for (std::vector<Index>* facts : {&sizes_, &times_, &samples_}) {
      if (!facts->empty()) world.max(*facts);
    }
  }

  Index size() const final { return std::ssize(list_.paths); }
  int label(Index index) const override { return list_.labels[index]; }
  void read(Index index, std::uint8_t* pixels) const override {
    load_image(open(index), image_size_, resample_, pixels);
  }
  bool decodes() const override { return true; }
  void check(Index index) const override { check_image(open(index)); }

  std::vector<std::uint64_t> fingerprint() const override {
    const Index own_stride = stride_ * ceil_div(std::ssize(samples_), kMostReadByAll);
    std::vector<std::uint64_t> words;
    for (Index i = 0; i < size(); ++i) {
      words.push_back(sizes_[i]);
      if (sizes_[i] == kUnknown || i % own_stride == 0) {  // opening a file that was not found gives the message
        words.push_back(sample(list_.paths[i]));
      } else if (i % stride_ == 0) {
        words.push_back(samples_[i / stride_]);
      }
    }
    return words;
  }

  std::optional<std::string> changed_file() const override {
    return changed_ < 0 ? std::nullopt : std::optional(list_.paths[changed_]);
  }

 private:
  void look_up(Range images) {
    for (Index i = images.begin; i < images.end; ++i) {
      const std::optional<FileStamp> stamp = stamp_of(list_.paths[i]);
      if (!stamp) continue;
      sizes_[i] = stamp->size;
      times_[i] = stamp->modified.time_since_epoch().count();
      if (i % stride_ == 0) samples_[i / stride_] = std::bit_cast<Index>(sample(list_.paths[i]));
    }
  }

  // Each host may have a copy of its own, with times of its own, so only a time since the start shows a change.
  Extent open(Index index) const {
    Extent file = Extent::open(list_.paths[index]);
    const auto [bytes, modified] = file.file->stamp();
    if (bytes != sizes_[index] || (modified > opened_ && modified.time_since_epoch().count() != times_[index]))
      changed_ = index;
    return file;
  }

  Index image_size_;
  Resample resample_;
  ImageList list_;
  Clock::time_point opened_ = Clock::now();
  Index stride_;  // between the sampled files
  std::vector<Index> sizes_;
  std::vector<Index> times_;
  std::vector<Index> samples_;
  mutable std::atomic<Index> changed_ = -1;
};

}  // namespace

std::shared_ptr<const Dataset> open_image_files(ImageList list, const Config& config, const World& world) {
  return std::make_shared<ImageFiles>(std::move(list), config, world);
}

ImageSplits unlabelled_images(const std::vector<std::string>& files, const Config& config, const World& world) {
  return {.train = open_image_files({}, config, world),
          .test = open_image_files({files, std::vector<int>(files.size())}, config, world)};
}

}  // namespace vit
