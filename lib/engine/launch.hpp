#pragma once

#include <memory>
#include <set>

#include "lib/base/error.hpp"
#include "lib/comm/world.hpp"
#include "lib/engine/console.hpp"
#include "lib/engine/device_setup.hpp"
#include "lib/engine/hosts.hpp"
#include "lib/profile/recorder.hpp"

namespace vit {

// What training asks of a launch beyond other commands.
struct LaunchOptions {
  bool first_weights = true;  // false if the caller is going to load others. LoRA's base is loaded all the same
  Index host_bytes = 0;       // what the caller will need in host memory, whatever the device
};

// A job made ready on this rank: the data is checked, the device chosen, and the model has its first weights.
// All ranks make one together, and all throw InputError if the job cannot run.
class Launch {
 public:
  // The job's data, if it is to have any, must be open. `other_bytes` is what the caller will need on this rank
  // besides.
  Launch(const Job& job, const World& world, const Connect& connect, Index other_bytes = 0, LaunchOptions options = {});

  const Data& data() const { return *job_.data; }
  const Listing& listing() const { return data().listing(); }
  Index data_threads() const { return job_.config.data.threads.value_or(cores_.threads); }
  bool on_cpu() const { return device_.on_cpu; }
  Backend& backend() const { return *device_.backend; }
  const std::string& device() const { return device_.description; }
  const Hosts& hosts() const { return hosts_; }
  const ReadShard& first_weights() const { return first_weights_.read; }
  Worker& worker() { return *worker_; }
  Console& console() { return console_; }
  Recorder* recorder() { return timed_ ? &recorder_ : nullptr; }  // with --profile

  // Of the training set or the scored one. All ranks must ask it for the same batches.
  Loader loader(Phase phase);

  // Throws InputError on all ranks if data files are plainly broken, and names them all. Each rank looks at its share
  // of them.
  void check_data();

  // Warns, once, of each broken file that a rank has had to read another in place of. All ranks call it.
  void warn_of_replaced_files();

  // The start-up summary: `warn`, then the mesh, the model and the memory, and then `introduce_inputs`.
  void introduce();
  void warn();
  void introduce_inputs();  // the device, the first weights and the data

 private:
  Job job_;  // as it is placed
  const World& world_;
  Console console_;
  std::set<std::string> replaced_;  // the warnings so far
  Cores cores_;
  Hosts hosts_;
  DeviceSetup device_;
  Recorder recorder_;
  std::unique_ptr<Backend> timed_;
  std::unique_ptr<Worker> worker_;
  FirstWeights first_weights_;
};

class Diverged : public RunError {
 public:
  using RunError::RunError;
};

// Totals are the same on all ranks, so all of them throw Diverged.
void require_finite(const Totals& totals, const std::string& loss_name, Index step, const Job& job);

}  // namespace vit
