#include "lib/checkpoint/frozen_weights.hpp"

#include <filesystem>

#include "lib/checkpoint/write_plan.hpp"
#include "lib/comm/values.hpp"

namespace vit {

void store_frozen_weights(const std::string& folder, const ReadShard& originals, const StageParameters& stages,
                          const Context& context, const World& world) {
  Manifest plan = make_write_plan(stages, context.place.mesh(), [](const Training& training) {
    return std::vector<std::string>(training.frozen ? 1 : 0, "weight");
  });
  plan.progress.step = 1;
  plan.slots = {"weight"};
  const std::vector<Checksum> checksums = joined_on_all_ranks(world, [&] {
    std::filesystem::create_directories(folder);
    PartWriter part(part_path(folder, world.rank()));
    for (const std::size_t i : parameters_to_write(plan, world.rank(), context.parameters))
      part.append(originals(context.parameters.all()[i]));
    return std::vector{part.finish()};
  });
  for (int rank = 0; rank < world.size(); ++rank) plan.parts[rank].checksum = checksums[rank];
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() == 0) write_durably(folder + "/" + kManifestFile, format_manifest(plan));
  });
}

}  // namespace vit
