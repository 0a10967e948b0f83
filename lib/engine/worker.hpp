#pragma once

#include <functional>
#include <map>
#include <tuple>
#include <vector>

#include "lib/data/loader.hpp"
#include "lib/engine/job.hpp"
#include "lib/nn/chunk.hpp"
#include "lib/nn/stream.hpp"
#include "lib/optim/loss_scale.hpp"
#include "lib/optim/optimizer.hpp"

namespace vit {

struct ArenaSizes {
  Index scratch = 0;  // for one slice
  Index tape = 0;
  Index replay = 0;  // for one slice
  Index stash = 0;
};

// A rank's memory, and what it sends in one training step, in bytes.
struct Footprint {
  Index parameters = 0;
  Index gradients = 0;
  Index optimizer = 0;
  Index activations = 0;
  Index buffers = 0;
  ArenaSizes arenas;  // parts of the last two
  std::map<Axes, Index> sent;

  Index memory() const { return parameters + gradients + optimizer + activations + buffers; }
  Index all_sent() const;
};

// Runs a step, or the evaluation of a batch if that is all the job does, as `rank` would. The backend and the groups
// only count.
Footprint dry_run(const Job& job, int rank);

// One rank's part of the model, and its part of each step. All ranks make the same calls.
class Worker {
 public:
  // Memory is laid out once, in the sizes that a dry run found.
  Worker(const Job& job, int rank, Backend& backend, Connect connect, const ArenaSizes& sizes);

  Context& context() { return context_; }
  Footprint footprint() const;
  Optimizer& optimizer() { return optimizer_.value(); }  // of a job that trains
  LossScale& loss_scale() { return loss_scale_; }
  BatchNeeds needs(Index batch_size) const;
  Loader loader(std::unique_ptr<BatchSource> source, Phase phase, Loader::Together together = {});

  void autotune_next_step() { autotunes_ = true; }  // see Backend::autotune

  // Repeats itself at half the loss scale until no gradient overflows. `inspect` runs before each update, when every
  // parameter's `grad` is the whole batch's, times the loss scale. `source` is the batch's loader.
  Totals step(const Batch& batch, Index number, double lr, const std::function<void()>& inspect = {},
              const Loader* source = nullptr);

  // After each batch, `inspect` gets this rank's part of the logits, laid out as `Inputs::logits`, and returns whether
  // to go on.
  Totals evaluate(Loader& loader, const std::function<bool(const Batch&, const std::vector<float>&)>& inspect = {});
  void evaluate(const Batch& batch);               // adds to the totals
  std::vector<float> predict(const Batch& batch);  // as `Inputs::predictions`, with zeros for what other ranks predict
  std::vector<float> embeddings() const { return download_rows(inputs_.embeddings); }  // of the last batch

 private:
  struct Tape {
    Arena arena;
    std::vector<ModelChunk::Saved> saved;  // for each slice
  };

  struct Graph {
    CapturedGraph run;
    std::map<Axes, Index> sent;  // which a replay does not count again
  };

  Range microbatch(Range replica, int number) const { return replica.share(job_.pipeline.microbatches, number); }
  Tensor mailbox(int number, int microbatch_number) const;
  void load(const Batch& batch);
  void prefetch(const Loader& loader);
  std::map<Axes, Index> counting(const std::function<void()>& work);  // returns the bytes that it has sent
  void run_as_graph(const Batch& batch, bool training, const std::function<void()>& work);
  void execute(const Schedule& schedule, bool training);
  void run(const StageTask& task, bool training);
  std::vector<float> download_rows(const Tensor& results) const;
  Totals read_totals();

  const Job& job_;
  Context context_;
  Group& pipeline_;
  Group& everyone_;
  StreamShard stream_;
  std::vector<Arena> replay_;  // for each slice, under `recompute` or with frozen layers
  BatchShape batch_shape_;
  std::vector<ModelChunk> chunks_;
  std::optional<Optimizer> optimizer_;
  LossScale loss_scale_;
  Inputs inputs_;
  Range largest_replica_;  // the first replica's samples of this batch
  Tensor input_bytes_;
  std::pair<const std::uint8_t*, Index> prefetched_;  // the batch's input bytes on the host, and its number
  Storage data_sets_;
  std::vector<Tape> tapes_;
  std::vector<Stash> stashes_;
  std::vector<Tensor> mailboxes_;
  std::map<Axes, Index> sent_;  // by the last step or evaluation of a batch
  bool autotunes_ = false;
  std::map<std::tuple<Index, const std::byte*, bool>, Graph> graphs_;  // last: they may refer to the groups
};

}  // namespace vit
