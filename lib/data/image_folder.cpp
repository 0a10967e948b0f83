#include "lib/data/image_folder.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <map>
#include <set>

#include "lib/data/image.hpp"
#include "lib/io/extent.hpp"
#include "lib/io/text.hpp"
#include "lib/io/units.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Names = std::initializer_list<std::string_view>;
using Split = std::map<std::string, std::vector<std::string>>;  // each class's images, as paths

bool is_among(std::string_view name, Names names) { return std::find(names.begin(), names.end(), name) != names.end(); }

// What a folder shows, by name and in the order of the names' bytes, which is the same on every host.
struct Listing {
  std::set<std::string> folders;
  std::set<std::string> files;

  explicit Listing(const std::string& path) {
    std::error_code error;
    for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error)) {
      const std::string name = entry->path().filename();
      if (name.starts_with('.') || is_among(name, {"__MACOSX", "@eaDir"})) continue;  // the last has thumbnails
      std::error_code unreadable;  // a broken link is reported if it is read
      (entry->is_directory(unreadable) ? folders : files).insert(name);
    }
    if (error) throw InputError(path + ": cannot read: " + error.message());
  }
};

class Finder {
 public:
  explicit Finder(const std::string& root) : root_(root), top_(root) {}

  bool saw_a_split() const { return saw_a_split_; }

  // The first of these that has images in classes.
  Split find_split(Names names) {
    for (const std::string_view name : names) {
      for (const std::string& folder : top_.folders) {
        if (lower_case(folder) != name) continue;
        saw_a_split_ = true;
        if (Split split = read_split(root_ / folder); !split.empty()) return split;
      }
    }
    return {};
  }

  std::vector<std::string> warnings() const {
    std::vector<std::string> lines;
    lines.reserve(left_out_.size());
    for (const auto& [cause, left_out] : left_out_)
      lines.push_back(
          fmt::format("left out {} {}, such as {}", counted(left_out.count, "image"), cause, left_out.first));
    return lines;
  }

 private:
  struct LeftOut {
    std::string first;
    Index count = 0;
  };

  void leave_out(const std::string& path, const std::string& cause) {
    ++left_out_.emplace(cause, LeftOut{printable(path)}).first->second.count;
  }

  bool is_image(const std::string& path) {
    const std::string ending = lower_case(path.substr(path.find_last_of("./")));
    if (is_among(ending, {".avif", ".bmp", ".gif", ".heic", ".jxl", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}))
      leave_out(path, "in other formats than JPEG and PNG");
    return is_among(ending, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"});
  }

  Split read_split(const std::string& path) {
    const Listing listing(path);
    Split split;
    for (const std::string& name : listing.folders) {
      std::set<fs::path> seen{fs::canonical(root_), fs::canonical(path)};
      std::vector<std::string> images;
      collect(fs::path(path) / name, seen, images);
      if (!images.empty()) split[name] = std::move(images);
    }
    for (const std::string& name : listing.files) {
      const std::string file = fs::path(path) / name;
      if (is_image(file)) leave_out(file, "outside the classes' folders");
    }
    return split;
  }

  // At any depth. Links may lead in a circle, so no folder is entered twice.
  void collect(const std::string& path, std::set<fs::path>& seen, std::vector<std::string>& images) {
    const Listing listing(path);
    if (!seen.insert(fs::canonical(path)).second) return;
    const std::string prefix = path + "/";
    for (const std::string& name : listing.files) {
      if (is_image(prefix + name)) images.push_back(prefix + name);
    }
    for (const std::string& name : listing.folders) collect(prefix + name, seen, images);
  }

  fs::path root_;
  Listing top_;
  bool saw_a_split_ = false;
  std::map<std::string, LeftOut> left_out_;  // by cause
};

class ImageFiles final : public Dataset {
 public:
  ImageFiles(Split split, const std::set<std::string>& classes, Index image_size, Resample resample)
      : image_size_(image_size), resample_(resample) {
    for (int label = 0; const std::string& name : classes) {
      std::move(split[name].begin(), split[name].end(), std::back_inserter(paths_));
      labels_.resize(paths_.size(), label++);
    }
  }

  Index size() const override { return std::ssize(paths_); }
  int label(Index index) const override { return labels_[index]; }
  void read(Index index, std::uint8_t* pixels) const override {
    load_image(paths_[index], image_size_, resample_, pixels);
  }
  bool decodes() const override { return true; }
  void check(Index index) const override { check_image(paths_[index]); }

  // Another image nearly always compresses to another size, so few files have to be opened.
  std::vector<std::uint64_t> fingerprint() const override {
    constexpr Index kMostOpened = 1024;
    constexpr Index kMostBytes = 65536;
    std::vector<std::uint64_t> words;
    for (Index i = 0; i < size(); ++i) {
      std::error_code error;
      words.push_back(fs::file_size(paths_[i], error));
      if (error || i % ceil_div(size(), kMostOpened) == 0)  // opening it gives the better message
        words.push_back(checksum(Extent::open(paths_[i]).text({0, kMostBytes})));
    }
    return words;
  }

 private:
  Index image_size_;
  Resample resample_;
  std::vector<std::string> paths_;
  std::vector<int> labels_;
};

}  // namespace

std::optional<Data> open_image_folder(const std::string& path, Index image_size, Resample resample) try {
  if (!fs::is_directory(path)) return std::nullopt;
  Finder finder(path);
  Split train = finder.find_split({"train", "training"});
  Split test = finder.find_split({"test", "testing", "val", "valid", "validation"});
  if (!finder.saw_a_split()) return std::nullopt;
  if (test.empty()) {
    throw InputError(path +
                     ": there is no JPEG or PNG image to test on, as test/CLASS/IMAGE; val, valid or validation may "
                     "stand for test");
  }

  Data data{.warnings = finder.warnings()};
  std::set<std::string> classes;
  std::vector<std::string> untrained;
  for (const auto& [name, images] : train) classes.insert(name);
  for (const auto& [name, images] : test) {
    if (classes.insert(name).second && !train.empty()) untrained.push_back(name);
  }
  if (!untrained.empty()) {
    data.warnings.push_back(fmt::format("{} has {} with test images but no training images, such as {}", path,
                                        counted(std::ssize(untrained), "class", "classes"), printable(untrained[0])));
  }
  data.classes = std::ssize(classes);
  for (const std::string& name : classes) data.label_names.push_back(is_utf8(name) ? name : printable(name));
  data.train = std::make_shared<ImageFiles>(std::move(train), classes, image_size, resample);
  data.test = std::make_shared<ImageFiles>(std::move(test), classes, image_size, resample);
  return data;
} catch (const fs::filesystem_error& error) {
  throw InputError(error.path1().string() + ": cannot read: " + error.code().message());
}

Data unlabelled_images(const std::vector<std::string>& files, Index image_size, Resample resample) {
  const std::set<std::string> classes{""};
  return {.train = std::make_shared<ImageFiles>(Split{}, classes, image_size, resample),
          .test = std::make_shared<ImageFiles>(Split{{"", files}}, classes, image_size, resample)};
}

}  // namespace vit
