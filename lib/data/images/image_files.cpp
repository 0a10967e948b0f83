#include "lib/data/images/image_files.hpp"

#include <mutex>
#include <set>
#include <thread>

#include "lib/comm/values.hpp"
#include "lib/data/on_threads.hpp"

namespace vit {
namespace {

constexpr Index kMostDecodedFirst = Index{256} << 20U;  // bytes; above it, training images get only the quick check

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
  ImageFiles(ImageList list, std::shared_ptr<const FileSet> files, const Config& config, Phase phase)
      : resize_(Resize::of(config)),
        skips_(config.data.skip_broken_images && phase == Phase::training),
        check_(phase == Phase::training && files->bytes() > kMostDecodedFirst ? Check::quick : Check::thorough),
        list_(std::move(list)),
        files_(std::move(files)) {}

  Index size() const final { return std::ssize(list_); }
  int label(Index index) const override { return list_[index].label; }

  // A broken training image can no longer leave the batch, which other ranks have too. The next of its class takes its
  // place, so the label that they have is still right.
  void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const override {
    const auto load = [&](Index image) {
      return try_reading(image, [&](const Extent& file) { load_image(file, resize_, choose, pixels); });
    };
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
    if (const auto fault = try_reading(index, [&](const Extent& file) { check_image(file, check_); }))
      throw InputError(*fault);
  }

  std::vector<std::string> paths() const override {
    std::vector<std::string> all(list_.size());
    std::ranges::transform(list_, all.begin(), &LabelledFile::path);
    return all;
  }

  std::vector<std::string> replaced_files() const override {
    const std::scoped_lock lock(mutex_);
    return {replaced_.begin(), replaced_.end()};
  }

 private:
  // Returns the file's fault. A file that has changed or gone is not broken, and throws DataChanged.
  std::optional<std::string> try_reading(Index index, const std::function<void(const Extent&)>& read) const {
    const std::string& path = list_[index].path;
    const Index place = std::ranges::lower_bound(files_->paths(), path) - files_->paths().begin();
    Extent file;
    std::optional<std::string> fault = fault_in([&] { read(file = Extent::open(path)); });
    if (file.file) files_->require_unchanged(place, *file.file);
    if (!file.file && files_->size_of(place) >= 0 && !stamp_of(path))
      throw DataChanged(path + " has gone since the job listed it");
    return fault;
  }

  Resize resize_;
  bool skips_;
  Check check_;
  ImageList list_;
  std::shared_ptr<const FileSet> files_;
  mutable std::mutex mutex_;
  mutable std::set<std::string> replaced_;
};

}  // namespace

std::shared_ptr<const Dataset> open_image_files(ImageList list, std::shared_ptr<const FileSet> files,
                                                const Config& config, Phase phase) {
  return std::make_shared<ImageFiles>(std::move(list), std::move(files), config, phase);
}

ImageSplits unlabelled_images(const std::vector<std::string>& files, const Config& config, const World& world) {
  std::vector<std::string> sorted = files;
  std::ranges::sort(sorted);
  const auto listed = std::make_shared<const FileSet>(std::move(sorted), world);
  ImageList list;
  for (const std::string& path : files) list.push_back({path});
  return {.train = open_image_files({}, listed, config, Phase::training),
          .test = open_image_files(list, listed, config, Phase::evaluation)};
}

std::map<Index, std::string> find_broken_images(const std::vector<std::string>& paths, const Config& config,
                                                const World& world) {
  const Index cores = std::thread::hardware_concurrency() / std::ssize(world.gather_on_host({0}));
  return joined_on_all_ranks(world, [&] {
    return faults_in(Range{0, std::ssize(paths)}.share(world.size(), world.rank()),
                     config.data.threads.value_or(std::clamp<Index>(cores, 1, 16)),
                     [&](Index i) { check_image(Extent::open(paths[i]), Check::thorough); });
  });
}

std::vector<std::string> check_images(const Dataset& dataset, Range images, Index threads) {
  std::vector<std::string> faults;
  for (const auto& [index, fault] : faults_in(images, threads, [&](Index i) { dataset.check(i); }))
    faults.push_back(fault);
  return faults;
}

}  // namespace vit
