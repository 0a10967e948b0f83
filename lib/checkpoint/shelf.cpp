#include "lib/checkpoint/shelf.hpp"

#include <fmt/format.h>

#include <charconv>
#include <filesystem>

#include "lib/config/run_files.hpp"
#include "lib/io/file.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
constexpr Index kLargestText = Index{256} << 20U;

std::string name_of(Index step) { return fmt::format("{}{:08}", kPrefix, step); }

// The steps of the entries whose names end in `suffix`, newest first.
std::vector<Index> list(const std::string& folder, const std::string& suffix) {
  std::vector<Index> steps;
  if (!fs::exists(folder)) return steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    Index step = 0;
    if (name.starts_with(kPrefix)) std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    if (step > 0 && name == name_of(step) + suffix) steps.push_back(step);
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

}  // namespace

std::string Shelf::path(Index step) const { return folder_ + "/" + name_of(step); }

std::vector<Index> Shelf::steps() const { return list(folder_, ""); }

Manifest Shelf::read_manifest(Index step) const {
  const std::string file = path(step) + "/" + kManifestFile;
  Manifest manifest = parse_manifest(read_text(file, kLargestText), file);
  if (manifest.progress.step != step)
    throw InputError(fmt::format("{}: it is of step {}, unlike its folder's name", file, manifest.progress.step));
  const std::string config = path(step) + "/" + kConfigFile;
  if (checksum(read_text(config, kLargestText)) != manifest.config)
    throw InputError(config + ": the file does not match the manifest's checksum");
  return manifest;
}

void Shelf::commit(const Manifest& manifest, const std::string& config, Index keep) const {
  const std::string partial = partial_path(manifest.progress.step);
  write_durably(partial + "/" + kConfigFile, config);
  write_durably(partial + "/" + kManifestFile, format_manifest(manifest));
  sync_folder(partial);
  fs::rename(partial, path(manifest.progress.step));
  sync_folder(folder_);

  for (std::vector<Index> kept = steps(); std::ssize(kept) > keep; kept.pop_back()) {
    fs::rename(path(kept.back()), partial_path(kept.back()));
    std::error_code ignored;  // on NFS, a file that someone is copying stays; the next start removes it
    fs::remove_all(partial_path(kept.back()), ignored);
  }
}

void Shelf::tidy(Index step) const {
  for (const Index left : list(folder_, ".partial")) fs::remove_all(partial_path(left));
  for (const Index later : steps()) {
    if (later <= step) break;
    fs::remove_all(path(later) + ".damaged");
    fs::rename(path(later), path(later) + ".damaged");
  }
}

}  // namespace vit
