// Finds CIFAR's files, in a folder or an archive, and joins them into data sets.
#include "lib/data/images/cifar.hpp"

#include <fmt/format.h>

#include <array>
#include <filesystem>
#include <functional>
#include <set>
#include <span>

#include "lib/base/text.hpp"
#include "lib/data/images/archive.hpp"
#include "lib/data/images/cifar_files.hpp"
#include "lib/data/images/image.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using namespace cifar;

struct Edition {
  const Variant* variant;
  std::span<const char* const> batches;  // the last is the test set
  const char* ending;                    // of a batch's name
  const char* names_file;
  const char* archive;
  BatchFile (*read_batch)(const Extent&, const Variant&);
  std::vector<std::string> (*read_names)(const Extent&, const Variant&);
};

constexpr std::array kBatches10{"data_batch_1", "data_batch_2", "data_batch_3",
                                "data_batch_4", "data_batch_5", "test_batch"};
constexpr std::array kBatches100{"train", "test"};

constexpr std::array kEditions{
    Edition{&kCifar10, kBatches10, ".bin", "batches.meta.txt", "cifar-10-binary.tar.gz", read_binary_batch,
            read_binary_names},
    Edition{&kCifar10, kBatches10, "", "batches.meta", "cifar-10-python.tar.gz", read_python_batch, read_python_names},
    Edition{&kCifar100, kBatches100, ".bin", "fine_label_names.txt", "cifar-100-binary.tar.gz", read_binary_batch,
            read_binary_names},
    Edition{&kCifar100, kBatches100, "", "meta", "cifar-100-python.tar.gz", read_python_batch, read_python_names}};

bool is_cifar_file(const std::string& name) {
  return std::any_of(kEditions.begin(), kEditions.end(), [&](const Edition& edition) {
    const auto is_it = [&](const std::string& batch) { return name == batch + edition.ending; };
    return name == edition.names_file || std::any_of(edition.batches.begin(), edition.batches.end(), is_it);
  });
}

// On a disk, or in an archive.
struct Folder {
  std::string name;
  std::function<bool(const std::string& file)> has;
  std::function<Extent(const std::string& file)> open;

  // That of its first batch, so a stray file of the other edition does no harm.
  const Edition* edition(const Variant& variant) const {
    for (std::size_t batch = 0; batch < kBatches10.size(); ++batch) {
      for (const Edition& edition : kEditions) {
        if (edition.variant != &variant || batch >= edition.batches.size()) continue;
        const std::string name = std::string(edition.batches[batch]) + edition.ending;
        const bool is_a_word = name == "train" || name == "test";  // any script may be called that
        if (has(name) && (!is_a_word || has(edition.names_file) || (has("train") && has("test")))) return &edition;
      }
    }
    return nullptr;
  }
};

// A broken link is reported when it is opened. A folder called `train` is one of images.
bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(fs::symlink_status(path, unreadable)) && !fs::is_directory(path, unreadable);
}

Folder disk_folder(const fs::path& path) {
  return {path, [=](const std::string& file) { return is_there(path / file); },
          [=](const std::string& file) { return Extent::open(path / file); }};
}

// All ranks call this, those without an archive with an empty path.
std::vector<Folder> folders_in_archive(const std::string& archive, const World& world) {
  world.run_or_fail_on_all_ranks([&] {
    if (is_cifar_file(fs::path(archive).filename()))
      throw InputError(archive + ": this is one of CIFAR's files; give the folder that holds them all");
  });
  std::map<fs::path, std::map<std::string, Extent>> contents;
  for (const auto& [member, extent] : unpack(archive, is_cifar_file, world))
    contents[fs::path(member).parent_path()][fs::path(member).filename()] = extent;

  std::vector<Folder> folders;
  for (const auto& [path, members] : contents) {
    const std::string name = path.empty() ? archive : archive + ":" + printable(path.string());
    const auto open = [name, files = members](const std::string& file) {
      if (!files.contains(file)) throw InputError(fmt::format("{}: {} is missing", name, file));
      return files.at(file);
    };
    folders.push_back({name, [files = members](const std::string& file) { return files.contains(file); }, open});
  }
  return folders;
}

std::vector<Folder> holding(const Variant& variant, std::vector<Folder> folders) {
  std::erase_if(folders, [&](const Folder& folder) { return folder.edition(variant) == nullptr; });
  return folders;
}

// The folder itself, or else those just inside it.
std::vector<Folder> folders_on_disk(const std::string& path, const Variant& variant) {
  if (disk_folder(path).edition(variant) != nullptr) return {disk_folder(path)};

  std::set<fs::path> inside;
  std::error_code error;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error)) {
    std::error_code unreadable;
    if (entry->is_directory(unreadable) && disk_folder(*entry).edition(variant) != nullptr) inside.insert(*entry);
  }
  if (error) throw InputError(path + ": cannot read: " + error.message());
  std::vector<Folder> folders;
  std::transform(inside.begin(), inside.end(), std::back_inserter(folders), disk_folder);
  return folders;
}

// Those on the disk, or else those in the official archives that the folder holds. All ranks call this.
std::vector<Folder> find_folders(const std::string& path, const Variant& variant, const World& world) {
  std::vector<Folder> folders;
  world.run_or_fail_on_all_ranks([&] {
    if (!path.empty()) folders = folders_on_disk(path, variant);
  });
  const bool looks_further = !path.empty() && folders.empty();
  for (const Edition& edition : kEditions) {
    if (edition.variant != &variant) continue;
    const std::string archive = fs::path(path) / edition.archive;
    for (const Folder& folder : folders_in_archive(looks_further && is_there(archive) ? archive : "", world))
      folders.push_back(folder);
  }
  return folders;
}

class JoinedBatches final : public Dataset {
 public:
  JoinedBatches(const Folder& folder, const Edition& edition, std::span<const char* const> names, const Resize& resize)
      : resize_(resize) {
    for (const std::string name : names) {
      starts_.push_back(size_);
      batches_.push_back(edition.read_batch(folder.open(name + edition.ending), *edition.variant));
      size_ += std::ssize(batches_.back().labels);
    }
    if (size_ == 0) batches_.front().file.refuse("the file is empty");
  }

  Index size() const override { return size_; }

  int label(Index index) const override {
    const Index batch = batch_of(index);
    return batches_[batch].labels[index - starts_[batch]];
  }

  void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const override {
    resize_image(stored(index).data(), kImageSize, resize_, choose, pixels);
  }

  bool decodes() const override { return resize_.size != kImageSize || resize_.before_crop() != kImageSize; }

  std::vector<std::uint64_t> fingerprint() const override {
    constexpr Index kMostBytes = Index{256} << 20U;
    std::vector<std::uint64_t> words;
    for (Index i = 0; i < size_; i += ceil_div(size_ * kImageBytes, kMostBytes)) {
      const auto pixels = stored(i);
      words.push_back(checksum(std::as_bytes(std::span(pixels))));
    }
    return words;
  }

  bool operator==(const JoinedBatches& other) const {
    bool equal = size_ == other.size_;
    for (Index i = 0; equal && i < size_; ++i) equal = label(i) == other.label(i) && stored(i) == other.stored(i);
    return equal;
  }

 private:
  std::array<std::uint8_t, kImageBytes> stored(Index index) const {
    std::array<std::uint8_t, kImageBytes> pixels{};
    const Index batch = batch_of(index);
    batches_[batch].read(index - starts_[batch], pixels.data());
    if (batches_[batch].file.file->stamp() != batches_[batch].stamp)
      throw DataChanged(batches_[batch].file.name +
                        " has changed since the job listed it, so nothing more is read from it");
    return pixels;
  }

  Index batch_of(Index index) const {
    return std::upper_bound(starts_.begin(), starts_.end(), index) - starts_.begin() - 1;
  }

  Resize resize_;
  std::vector<BatchFile> batches_;
  std::vector<Index> starts_;  // each batch's first index
  Index size_ = 0;
};

// Many people have both editions side by side. That is ambiguous only if they differ.
ImageSplits open_folders(const std::vector<Folder>& folders, const Variant& variant, const Resize& resize) {
  const auto open = [&](const Folder& folder) {
    const Edition& edition = *folder.edition(variant);
    const auto join = [&](std::span<const char* const> names) {
      return std::make_shared<JoinedBatches>(folder, edition, names, resize);
    };
    return std::array{join(edition.batches.first(edition.batches.size() - 1)), join(edition.batches.last(1))};
  };
  const Folder& first = folders.front();
  const auto [train, test] = open(first);
  for (const Folder& folder : std::span(folders).subspan(1)) {
    const auto [other_train, other_test] = open(folder);
    if (*train != *other_train || *test != *other_test) {
      throw InputError(fmt::format("{} and {} hold different data; set data.path to a place that has only one",
                                   first.name, folder.name));
    }
  }
  ImageSplits data{train, test, variant.classes};
  const Edition& edition = *first.edition(variant);
  if (first.has(edition.names_file)) data.label_names = edition.read_names(first.open(edition.names_file), variant);
  if (std::ssize(data.label_names) != variant.classes) data.label_names.clear();
  return data;
}

}  // namespace

std::optional<ImageSplits> open_cifar(const std::string& path, const Resize& resize, const World& world) {
  std::error_code unreadable;
  const bool is_archive = !fs::is_directory(path, unreadable);
  const std::vector<Folder> unpacked = folders_in_archive(is_archive ? path : "", world);
  for (const Variant* variant : {&kCifar10, &kCifar100}) {
    const std::vector<Folder> found = find_folders(is_archive ? "" : path, *variant, world);
    std::optional<ImageSplits> data;
    world.run_or_fail_on_all_ranks([&] {
      const std::vector<Folder> folders = holding(*variant, is_archive ? unpacked : found);
      if (!folders.empty()) data = open_folders(folders, *variant, resize);
    });
    std::array<Index, 2> any{data ? 1 : 0, data ? 0 : 1};
    world.max(any);
    if (any[0] == any[1]) throw InputError("the ranks have found different kinds of data in " + path);
    if (data) return data;
  }
  return std::nullopt;
}

}  // namespace vit
