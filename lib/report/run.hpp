// What a run's folder says. It is read without a lock, so the run may still be writing it.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/pipeline/schedule.hpp"
#include "lib/report/series.hpp"

namespace vit::report {

// From metrics.jsonl.
struct History {
  Series loss;
  Series grad_norm;
  Series lr;
  Series speed;  // targets a second
  Series test_loss;
  Series accuracy;  // percent
  Series perplexity;
  Series balancing_loss;
  Series least_load;  // of any layer's expert, over the mean
  Series most_load;
  std::map<Index, std::array<double, 2>> loads;                      // the last step's least and most, by layer
  std::map<Index, std::vector<std::array<std::string, 2>>> samples;  // prompts and texts, by step
  std::string split;                                                 // that is evaluated
  Clocks end{};
  bool counts_tokens = false;  // as its targets, in place of images
  std::optional<double> last_perplexity;
  std::optional<double> last_accuracy;
  double best_accuracy = 0;
  double best_step = 0;  // the first that has it
  double last_test_loss = 0;
  double best_loss = 0;
  double best_loss_step = 0;
};

struct Rank {
  Index host;
  std::array<Index, 5> memory;  // parameters, gradients, optimizer, activations and buffers
  Index resident;
  std::map<std::string, Index> sent;  // in a step, by group
};

// From ranks.json.
struct Cluster {
  Index last_step;
  Index parameters;
  std::string device;
  std::string tp_mode;                              // empty without tensor parallelism
  std::vector<std::pair<std::string, Index>> axes;  // those above size 1, slowest first
  std::string schedule_name;
  PipelineKind schedule;
  PipelineShape pipeline;
  std::vector<Rank> ranks;
};

// From confusion.json.
struct Confusion {
  struct Cell {
    Index truth;
    Index predicted;
    Index count;
  };

  Index step;
  std::vector<std::string> labels;
  std::vector<Cell> cells;
};

struct Run {
  std::string folder;
  std::string name;
  bool finished = false;
  History history;
  std::map<std::string, std::string> config;  // as YAML; a key that is newer than the run has its default
  std::optional<Cluster> cluster;
  std::optional<Confusion> confusion;
  std::vector<std::string> problems;  // each is a file, or lines of one, that had to be left out
};

// Each folder is a run, or holds runs. Throws InputError for any other.
std::vector<Run> read_runs(const std::vector<std::string>& folders);

}  // namespace vit::report
