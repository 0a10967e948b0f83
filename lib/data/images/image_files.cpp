#include "lib/data/images/image_files.hpp"

#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "lib/data/on_threads.hpp"

namespace vit {
namespace {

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
  ImageFiles(ImageList list, std::shared_ptr<const FileSet> files, const Config& config)
      : resize_(Resize::of(config)),
        skips_(config.data.skip_broken_images),
        list_(std::move(list)),
        files_(std::move(files)) {}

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
    check_image(open(index), files_->bytes() <= kMostDecodedFirst ? Check::thorough : Check::quick);
  }

  std::vector<std::string> paths() const override { return list_.paths; }

  std::vector<std::string> replaced_files() const override {
    const std::scoped_lock lock(mutex_);
    return {replaced_.begin(), replaced_.end()};
  }

 private:
  Extent open(Index index) const {
    Extent file = Extent::open(list_.paths[index]);
    files_->require_unchanged(std::ranges::lower_bound(files_->paths(), file.name) - files_->paths().begin(),
                              *file.file);
    return file;
  }

  Resize resize_;
  bool skips_;
  ImageList list_;
  std::shared_ptr<const FileSet> files_;
  mutable std::mutex mutex_;
  mutable std::set<std::string> replaced_;
};

}  // namespace

std::shared_ptr<const Dataset> open_image_files(ImageList list, std::shared_ptr<const FileSet> files,
                                                const Config& config) {
  return std::make_shared<ImageFiles>(std::move(list), std::move(files), config);
}

ImageSplits unlabelled_images(const std::vector<std::string>& files, const Config& config, const World& world) {
  std::vector<std::string> sorted = files;
  std::ranges::sort(sorted);
  const auto listed = std::make_shared<const FileSet>(std::move(sorted), world);
  return {.train = open_image_files({}, listed, config),
          .test = open_image_files({files, std::vector<int>(files.size())}, listed, config)};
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
