#include "lib/data/shared_file.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

namespace vit {

std::shared_ptr<const File> shared_file(const World& world, Index key, const std::function<void(File&)>& fill) {
  const auto first_with_key = [&](const std::vector<Index>& own) {
    const auto host = world.gather_on_host(own);
    return *std::ranges::find(host, key, [](const std::vector<Index>& rank) { return rank[0]; });
  };
  std::shared_ptr<File> file;
  const auto make = [&] { fill(*(file = std::make_shared<File>(File::create_in_memory()))); };
  const bool is_first = first_with_key({key, world.rank()})[1] == world.rank();
  world.run_or_fail_on_all_ranks([&] {
    if (is_first) make();
  });

  const auto last_written = [](const FileStamp& stamp) { return stamp.modified.time_since_epoch().count(); };
  const std::vector<Index> first =
      first_with_key({key, getpid(), file ? file->descriptor() : 0, file ? last_written(file->stamp()) : 0});
  world.run_or_fail_on_all_ranks([&] {
    if (is_first) return;
    // A rank in a container of its own cannot see the first rank's files, and makes its own copy.
    const std::string path = fmt::format("/proc/{}/fd/{}", first[1], first[2]);
    const std::optional<FileStamp> seen = stamp_of(path);
    if (!seen || last_written(*seen) != first[3]) return make();
    file = std::make_shared<File>(File::open(path));
  });
  return file;
}

}  // namespace vit
