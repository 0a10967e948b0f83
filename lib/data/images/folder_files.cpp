#include "lib/data/images/folder_files.hpp"

#include <filesystem>
#include <set>

#include "lib/base/text.hpp"
#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

bool starts_as_image(const fs::path& path) try {
  if (is_among(ending_of(path), {".txt", ".json", ".xml"})) return false;  // which may lie beside every image
  return fs::is_regular_file(path) && is_image(Extent::open(path).text({0, kSignatureBytes}));
} catch (const InputError&) {
  return false;  // nothing says that it is one
}

// Links may lead in a circle, so none is followed to a folder in `seen`. That holds the folders above, and within one
// class of a split, which lies two levels down, also those beside.
void add_files(const fs::path& root, const std::string& folder, const std::set<fs::path>& skipped,
               std::set<fs::path>& seen, FolderFiles& files) {
  std::set<std::pair<bool, std::string>> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(root / folder)) {
    std::error_code unreadable;  // a broken link is reported if it is read
    entries.emplace(entry.is_directory(unreadable), entry.path().filename());
  }
  for (const auto& [is_folder, name] : entries) {
    if (name.starts_with('.') || is_among(name, {"__MACOSX", "@eaDir", "lost+found"})) continue;
    const std::string path = folder + name;
    if (!is_folder) {
      (has_image_ending(name) || starts_as_image(root / path) ? files.images : files.others).push_back(path);
    } else if (const fs::path real = fs::canonical(root / path);
               !skipped.contains(path + "/") && seen.insert(real).second) {
      const bool is_high = std::ranges::count(folder, '/') < 2;
      std::set<fs::path> copy = is_high ? seen : std::set<fs::path>{};
      add_files(root, path + "/", skipped, is_high ? copy : seen, files);
      if (is_high) seen.erase(real);
    }
  }
}

}  // namespace

std::string ending_of(const std::string& name) { return lower_case(fs::path(name).extension()); }

bool has_image_ending(const std::string& name) {
  return is_among(ending_of(name), {".jpg", ".jpeg", ".jpe", ".jfif", ".png",  ".bmp",  ".gif",  ".pbm",  ".pgm",
                                    ".ppm", ".pnm",  ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".jxl",
                                    ".cr2", ".nef",  ".arw", ".dng",  ".jp2",  ".tga",  ".psd",  ".dcm"});
}

FolderFiles list_folder(const std::string& root, const std::vector<std::string>& skipped) try {
  std::set<fs::path> folders;
  for (const std::string& path : skipped) folders.insert(fs::path(path + "/").lexically_normal());
  std::set<fs::path> seen{fs::canonical(root)};
  FolderFiles files;
  add_files(root, "", folders, seen, files);
  return files;
} catch (const fs::filesystem_error& error) {
  throw InputError(error.path1().string() + ": cannot read: " + error.code().message());
}

}  // namespace vit
