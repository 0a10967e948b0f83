#pragma once

#include "kernels/arena.hpp"
#include "lib/comm/groups.hpp"
#include "lib/parallel/adapter_spec.hpp"
#include "lib/parallel/constants.hpp"
#include "lib/parallel/fibers.hpp"
#include "lib/parallel/gatherer.hpp"
#include "lib/parallel/layout.hpp"
#include "lib/parallel/parameters.hpp"
#include "lib/parallel/scatterer.hpp"

namespace vit {

// What the layers of one rank share.
struct Context {
  Context(const ParallelConfig& config, Precision precision, const Place& where, Backend& device, Connect connect,
          Index scratch_bytes, int slice_count = 1)
      : parallel(config),
        place(where),
        backend(device),
        groups(where, std::move(connect)),
        parameters(config, operand_type(precision), where, device, groups),
        compute(operand_type(precision)),
        storage(device),
        state(storage.take(1, sizeof(StepState), DType::u8)),
        totals(storage.take(1, sizeof(Totals) / sizeof(double), DType::f64)) {
    for (int i = 0; i < slice_count; ++i) scratches.emplace_back(device, scratch_bytes);
  }

  // Call this once the layers have declared their parameters.
  void allocate() {
    parameters.allocate();
    gatherer.allocate(storage, parallel.keep_gathered.weights);
    scatterer.allocate(storage);
  }

  void run(const Op& op) {
    if (is_given_up == nullptr || !is_given_up()) backend.run(op);
    groups.advance();
  }

  // Adds the sum of the rows to a vector's gradient, unless it is frozen and has none.
  void add_rows(const Tensor& rows, const Tensor& gradient) {
    if (gradient.given()) run(ColumnSum{rows, gradient});
  }

  // Gives the other slices a turn, and then waits. It does so even if this rank has nothing to wait for, because
  // otherwise ranks would start their collectives in different orders.
  void wait(const Group& group, Pending pending) {
    if (group.size() > 1) slices.yield();
    pending.wait();
  }
  void run(Group& group, const Collective& collective) { wait(group, group.start(collective)); }

  // A CPU keeps logits and convolved images in f32, while they are in its caches. A GPU would move twice the bytes.
  DType result_type() const { return on_gpu ? compute : DType::f32; }

  // For the running slice's tensors that do not outlive a layer's forward or backward.
  Arena& scratch() { return scratches[slices.index()]; }

  const ParallelConfig& parallel;
  Place place;
  Backend& backend;
  Groups groups;
  Parameters parameters;
  Gatherer gatherer{backend, parameters};
  Scatterer scatterer{backend, parameters};
  DType compute;  // of the operands of matmuls
  bool on_gpu = false;
  bool training = true;                 // or else evaluating
  std::optional<AdapterRule> adapters;  // for the layer that is declaring its parameters
  Index logit_rows = 0;                 // as in Placement
  Fibers slices;                        // of the microbatch: see slices.hpp
  std::vector<Arena> scratches;
  Storage storage;
  Constants constants{backend, storage};
  Tensor state;   // a StepState
  Tensor totals;  // a Totals

  bool (*is_given_up)() = nullptr;  // says whether the rest of the step is of no use
};

}  // namespace vit
