#include "lib/checkpoint/directory.hpp"

#include <fmt/format.h>

#include <charconv>
#include <filesystem>
#include <random>

#include "lib/base/file.hpp"
#include "lib/checkpoint/part.hpp"
#include "lib/checkpoint/shard_reader.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";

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

bool is_checkpoint(const std::string& folder) {
  return stamp_of(folder + "/" + kManifestFile) && stamp_of(folder + "/" + kConfigFile);
}

Manifest read_manifest(const std::string& checkpoint) {
  const std::string file = checkpoint + "/" + kManifestFile;
  Manifest manifest = parse_manifest(read_text(file, kLargestText), file);
  std::map<std::string, Checksum> texts = manifest.files;
  texts[kConfigFile] = manifest.config;
  for (const auto& [name, sum] : texts) {
    const std::string path = fs::path(checkpoint) / name;
    if (checksum(read_text(path, kLargestText)) != sum)
      throw InputError(path + ": the file does not match the manifest's checksum");
  }
  return manifest;
}

void link_folder(const std::string& from, const std::string& to) {
  fs::create_directories(to);
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path name = to / entry.path().filename();
    std::error_code has_no_links;
    fs::create_hard_link(entry, name, has_no_links);
    if (has_no_links && fs::copy_file(entry, name)) File::extend(name).sync();
  }
  sync_folder(to);
}

std::string CheckpointDirectory::path(Index step) const { return folder_ + "/" + name_of(step); }

std::vector<Index> CheckpointDirectory::steps() const { return list(folder_, ""); }

Manifest CheckpointDirectory::read_manifest(Index step) const {
  Manifest manifest = vit::read_manifest(path(step));
  if (manifest.progress.step == step) return manifest;
  throw InputError(fmt::format("{}/{}: it is of step {}, unlike its folder's name", path(step), kManifestFile,
                               manifest.progress.step));
}

// A trial of an empty checkpoint, under a number that no host can have from an earlier run, or in its cache.
void CheckpointDirectory::require_shared(const World& world) const {
  Index number = (Index{1} << 32U) + std::random_device()();
  world.max({&number, 1});
  const std::string trial = partial_path(number);
  const auto remove_trial = [&] {
    std::error_code ignored;
    if (world.rank() == 0) fs::remove_all(trial, ignored);
  };
  try {
    world.run_or_fail_on_all_ranks([&] {
      if (world.rank() == 0) fs::create_directories(trial);
    });
    world.run_or_fail_on_all_ranks([&] { File::create(part_path(trial, world.rank())); });
    world.run_or_fail_on_all_ranks([&] {
      for (int rank = 0; world.rank() == 0 && rank < world.size(); ++rank) File::open(part_path(trial, rank));
    });
  } catch (const std::runtime_error& error) {
    remove_trial();
    throw InputError(
        fmt::format("{}. Every rank writes its part of a checkpoint into {}, so all hosts must share output.dir, "
                    "unless checkpoint.keep is 0",
                    error.what(), folder_));
  }
  remove_trial();
}

void CheckpointDirectory::commit(const Manifest& manifest, const std::map<std::string, std::string>& texts,
                                 Index keep) const {
  const std::string partial = partial_path(manifest.progress.step);
  for (Index part = 0; part < std::ssize(manifest.parts); ++part)
    const PartReader seen(part_path(partial, part), manifest.parts[part]);
  if (fs::exists(frozen_path())) link_folder(frozen_path(), partial + "/" + kFrozenFolder);
  write_files(partial, texts);
  write_durably(partial + "/" + kManifestFile, format_manifest(manifest));
  sync_folder(partial);
  fs::rename(partial, path(manifest.progress.step));
  sync_folder(folder_);
  keep_newest(keep);
}

void CheckpointDirectory::keep_newest(Index count) const {
  for (std::vector<Index> kept = steps(); std::ssize(kept) > count; kept.pop_back()) {
    fs::rename(path(kept.back()), partial_path(kept.back()));
    std::error_code ignored;  // on NFS, a file that someone is copying stays; the next start removes it
    fs::remove_all(partial_path(kept.back()), ignored);
  }
}

void CheckpointDirectory::tidy(Index step) const {
  fs::remove_all(frozen_path());
  for (const Index left : list(folder_, ".partial")) fs::remove_all(partial_path(left));
  for (const Index later : steps()) {
    if (later <= step) break;
    fs::remove_all(path(later) + ".damaged");
    fs::rename(path(later), path(later) + ".damaged");
  }
}

void CheckpointDirectory::clear() const {
  tidy(std::numeric_limits<Index>::max());
  keep_newest(0);
  for (const Index damaged : list(folder_, ".damaged")) fs::remove_all(path(damaged) + ".damaged");
}

}  // namespace vit
