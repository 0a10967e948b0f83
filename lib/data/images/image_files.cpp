#include "lib/data/images/image_files.hpp"

#include <atomic>
#include <bit>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "lib/data/images/on_threads.hpp"

namespace vit {
namespace {

using Clock = std::chrono::system_clock;

constexpr Index kUnknown = std::numeric_limits<Index>::min();

// Another image nearly always compresses to another size, so the fingerprint has the contents of few files.
constexpr Index kMostSampled = 1024;
constexpr Index kSampledBytes = 65536;
constexpr Index kMostReadByAll = 16;  // of those, so that a host with another copy of the folder is noticed

Checksum sample(const std::string& path) { return checksum(Extent::open(path).text({0, kSampledBytes})); }

constexpr Index kMostDecodedFirst = Index{256} << 20U;  // bytes; a larger set gets only the quick check before a run

// What `work` has found to be wrong with a file. A failure of the system says nothing about the file, and passes.
std::optional<std::string> fault_in(const std::function<void()>& work) try {
  work();
  return std::nullopt;
} catch (const IoError&) {
  throw;
} catch (const InputError& error) {
  return error.what();
}

std::map<Index, std::string> faults_in(Range images, Index threads, const std::function<void(Index)>& check) {
  std::map<Index, std::string> faults;
  std::mutex mutex;
  on_threads(images.size(), threads, [&](Index i) {
    const std::optional<std::string> fault = fault_in([&] { check(images.begin + i); });
    const std::scoped_lock lock(mutex);
    if (fault) faults[images.begin + i] = *fault;
  });
  return faults;
}

class ImageFiles final : public Dataset {
 public:
  ImageFiles(ImageList list, const Config& config, const World& world)
      : resize_(Resize::of(config)),
        skips_(config.data.skip_broken_images),
        list_(std::move(list)),
        stride_(std::max<Index>(1, ceil_div(size(), kMostSampled))),
        sizes_(size(), kUnknown),
        times_(size(), kUnknown),
        samples_(ceil_div(size(), stride_), kUnknown) {
    world.together([&] { look_up(Range{0, size()}.share(world.size(), world.rank())); });
    for (std::vector<Index>* facts : {&sizes_, &times_, &samples_}) {
      if (!facts->empty()) world.max(*facts);
    }
    for (const Index size : sizes_) bytes_ += std::max<Index>(size, 0);
  }

  Index size() const final { return std::ssize(list_.paths); }
  int label(Index index) const override { return list_.labels[index]; }

  // A broken image can no longer leave the batch, which other ranks have too. The next of its class takes its place,
  // so the label that they have is still right.
  void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const override {
    const auto load = [&](Index image) { return fault_in([&] { load_image(open(image), resize_, choose, pixels); }); };
    const std::optional<std::string> fault = load(index);
    if (!fault) return;
    if (!skips_)
      throw InputError(*fault + ". With --set data.skip_broken_images=true, the same command goes on without it");
    for (Index other = (index + 1) % size(); other != index; other = (other + 1) % size()) {
      if (label(other) != label(index) || load(other)) continue;
      const std::scoped_lock lock(mutex_);
      replaced_.insert(*fault + "; the next image of its class takes its place");
      return;
    }
    throw InputError(*fault + ", and its class has no other image that can be read");
  }

  bool decodes() const override { return true; }
  void check(Index index) const override {
    check_image(open(index), bytes_ <= kMostDecodedFirst ? Check::thorough : Check::quick);
  }

  std::vector<std::uint64_t> fingerprint() const override {
    const Index own_stride = stride_ * ceil_div(std::ssize(samples_), kMostReadByAll);
    std::vector<std::uint64_t> words;
    for (Index i = 0; i < size(); ++i) {
      words.push_back(sizes_[i]);
      if (sizes_[i] == kUnknown) continue;  // `check` names it
      if (i % own_stride == 0) {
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

  std::vector<std::string> replaced_files() const override {
    const std::scoped_lock lock(mutex_);
    return {replaced_.begin(), replaced_.end()};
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

  Resize resize_;
  bool skips_;
  ImageList list_;
  Clock::time_point opened_ = Clock::now();
  Index stride_;  // between the sampled files
  std::vector<Index> sizes_;
  std::vector<Index> times_;
  std::vector<Index> samples_;
  Index bytes_ = 0;
  mutable std::atomic<Index> changed_ = -1;
  mutable std::mutex mutex_;
  mutable std::set<std::string> replaced_;
};

}  // namespace

std::shared_ptr<const Dataset> open_image_files(ImageList list, const Config& config, const World& world) {
  return std::make_shared<ImageFiles>(std::move(list), config, world);
}

ImageSplits unlabelled_images(const std::vector<std::string>& files, const Config& config, const World& world) {
  return {.train = open_image_files({}, config, world),
          .test = open_image_files({files, std::vector<int>(files.size())}, config, world)};
}

std::map<Index, std::string> find_broken_images(const std::vector<std::string>& paths, const Config& config,
                                                const World& world) {
  const Index cores = std::thread::hardware_concurrency() / std::ssize(world.gather_on_host({0}));
  std::string bytes;  // as CBOR, since a file's name need not be UTF-8
  world.together([&] {
    const auto own = faults_in(Range{0, std::ssize(paths)}.share(world.size(), world.rank()),
                               config.data.threads.value_or(std::clamp<Index>(cores, 1, 16)),
                               [&](Index i) { check_image(Extent::open(paths[i]), Check::thorough); });
    nlohmann::json::to_cbor(own, bytes);
  });
  std::map<Index, std::string> all;
  for (const std::string& part : world.gather(bytes)) all.merge(nlohmann::json::from_cbor(part).get<decltype(all)>());
  bytes.clear();
  nlohmann::json::to_cbor(all, bytes);
  world.broadcast(bytes);
  return nlohmann::json::from_cbor(bytes).get<decltype(all)>();
}

std::vector<std::string> check_images(const Dataset& dataset, Range images, Index threads) {
  std::vector<std::string> faults;
  for (const auto& [index, fault] : faults_in(images, threads, [&](Index i) { dataset.check(i); }))
    faults.push_back(fault);
  return faults;
}

}  // namespace vit
