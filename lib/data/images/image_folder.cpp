#include "lib/data/images/image_folder.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/data/images/image_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Names = std::initializer_list<std::string_view>;
using ImagesByClass = std::map<std::string, std::vector<std::string>>;  // each class's images, as paths from the root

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
  ImagesByClass find_split(Names names) {
    for (const std::string_view name : names) {
      for (const std::string& folder : top_.folders) {
        if (lower_case(folder) != name) continue;
        saw_a_split_ = true;
        if (ImagesByClass split = read_split(root_ / folder); !split.empty()) return split;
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

  ImagesByClass read_split(const std::string& path) {
    const Listing listing(path);
    const std::size_t root_length = (root_ / "").string().size();
    ImagesByClass split;
    for (const std::string& name : listing.folders) {
      std::set<fs::path> seen{fs::canonical(root_), fs::canonical(path)};
      std::vector<std::string> images;
      collect(fs::path(path) / name, seen, images);
      for (std::string& image : images) image.erase(0, root_length);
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

// Null without a split.
Json list_folder(const std::string& path) try {
  if (!fs::is_directory(path)) return nullptr;
  Finder finder(path);
  const ImagesByClass train = finder.find_split({"train", "training"});
  const ImagesByClass test = finder.find_split({"test", "testing", "val", "valid", "validation"});
  if (!finder.saw_a_split()) return nullptr;
  if (test.empty()) {
    throw InputError(path +
                     ": there is no JPEG or PNG image to test on, as test/CLASS/IMAGE; val, valid or validation may "
                     "stand for test");
  }
  return {{"train", train}, {"test", test}, {"warnings", finder.warnings()}};
} catch (const fs::filesystem_error& error) {
  throw InputError(error.path1().string() + ": cannot read: " + error.code().message());
}

// As CBOR, since a file's name need not be UTF-8.
Json list_once(const std::string& path, const World& world) {
  std::string bytes;
  world.together([&] {
    if (world.rank() == 0) Json::to_cbor(list_folder(path), bytes);
  });
  world.broadcast(bytes);
  return Json::from_cbor(bytes);
}

ImageList with_labels(const fs::path& root, const ImagesByClass& split, const std::set<std::string>& classes) {
  const std::string prefix = root / "";
  ImageList list;
  for (int label = 0; const std::string& name : classes) {
    if (const auto found = split.find(name); found != split.end()) {
      for (const std::string& image : found->second) list.paths.push_back(prefix + image);
    }
    list.labels.resize(list.paths.size(), label++);
  }
  return list;
}

}  // namespace

std::optional<ImageSplits> open_image_folder(const Config& config, const World& world, Splits splits) {
  const std::string& path = config.data.path;
  const Json listing = list_once(path, world);
  if (listing.is_null()) return std::nullopt;
  const auto train = listing["train"].get<ImagesByClass>();
  const auto test = listing["test"].get<ImagesByClass>();

  ImageSplits data{.warnings = listing["warnings"].get<std::vector<std::string>>()};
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
  data.train =
      open_image_files(splits == Splits::both ? with_labels(path, train, classes) : ImageList{}, config, world);
  data.test = open_image_files(with_labels(path, test, classes), config, world);
  return data;
}

}  // namespace vit
