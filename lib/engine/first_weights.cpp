#include "lib/engine/first_weights.hpp"

#include "lib/nn/initialise.hpp"

namespace vit {

FirstWeights open_first_weights(const Job& job) {
  const ReadShard drawn = [&job](const Parameter& parameter) { return initial_values(parameter, job.config.seed); };
  const StoredModel& source = job.source;
  if (source.folder.empty()) return {drawn};

  StageParameters of_model = job.parameters();
  StageParameters adapters = of_model;
  for (auto& stage : of_model) std::erase_if(stage, std::not_fn(&ParameterSpec::is_of_the_model));
  for (auto& stage : adapters)
    std::erase_if(stage, [](const ParameterSpec& spec) { return spec.kind != ParameterSpec::Kind::adapter; });
  FirstWeights first = job.model->open_first_weights(job.config, source, job.data ? job.data->listing() : Listing{},
                                                     job.phase, of_model);
  first.changes.insert(
      first.changes.begin(),
      "from " +
          (source.adapter ? source.adapter->base + ", with the adapter of " + source.adapter->folder : source.folder));

  std::shared_ptr<StoredWeights> trained;
  if (source.adapter && !source.adapter->merges) {
    trained = open_adapter(source.adapter->folder, job.model->tensor_names());
    trained->expect(adapters, [](const std::string& name) { return name.find(".lora_") == std::string::npos; });
  }
  first.read = [stored = first.read, trained, drawn](const Parameter& one) {
    if (one.spec.is_of_the_model()) return stored(one);
    return trained && one.spec.kind == ParameterSpec::Kind::adapter ? trained->shard_of(one) : drawn(one);
  };
  return first;
}

}  // namespace vit
