// What the planner knows of a cluster. docs/planner.md explains each key of its file.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cpu/matmul_memory.hpp"
#include "lib/config/config.hpp"

namespace vit {

inline constexpr std::array kPrecisions{Precision::fp32, Precision::tf32, Precision::bf16, Precision::fp16};

// Rates are those of one rank, while all ranks of its host are busy.
struct Machine {
  struct Link {
    double latency_us = 0;
    double gb_per_second = 0;  // in each direction
  };
  struct Rates {
    std::vector<double> matmul_gflops;  // for each of `matmul_sizes`
    double attention_gflops = 0;
    std::optional<double> peak_gflops;  // from a data sheet
  };
  struct Cpu {
    double spare_core_gain = 0.9;  // the speed that a rank gains from an absent rank's cores, as a share of its own
    bool bf16_on_onednn = false;   // the file's `bf16_products`
    bool all_on_onednn = false;    // the file's `always_packs`

    cpu::MatMulPolicy matmul_policy() const { return {.has_tiles = !all_on_onednn, .bf16_on_onednn = bf16_on_onednn}; }
  };

  std::string description;
  Device device = Device::cpu;
  Index ranks_per_host = 1;
  double memory_gib = 0;
  double operation_us = 0;
  double memory_gb_per_second = 0;
  double dropout_giga_per_second = 0;
  std::vector<Index> matmul_sizes;  // ascending sides of square matmuls
  std::array<Rates, kPrecisions.size()> rates;
  Link within_host;
  Link between_hosts;
  Cpu cpu;

  Rates& at(Precision precision) { return rates.at(static_cast<std::size_t>(precision)); }
  const Rates& at(Precision precision) const { return rates.at(static_cast<std::size_t>(precision)); }

  // The FLOP/s of an [m, k] by [k, n] matmul, which are those of the square one with as many FLOPs for each element.
  double matmul_flops(Precision precision, Index m, Index k, Index n) const;

  // The data sheet's FLOP/s, or else the best rate of any matmul.
  double peak_flops(Precision precision) const;

  // The same hosts with another number of ranks each. A GPU keeps its figures, while CPU ranks divide the host's cores,
  // memory and network.
  Machine with_ranks_per_host(int ranks) const;

  // The machine as a job of this many ranks finds it. CPU ranks that do not fill a host share its spare cores and
  // memory.
  Machine for_job(int ranks) const;

  // How much faster a CPU rank is with the cores of `slots` ranks.
  double speedup(Index slots) const { return 1 + static_cast<double>(slots - 1) * cpu.spare_core_gain; }
  void scale_rates(double factor);

  Index memory_bytes() const { return static_cast<Index>(memory_gib * 0x1p30); }
  std::string to_yaml() const;
};

// The shipped machine or the file that `parallel.machine` names, or else the shipped machine that suits the device.
Machine find_machine(const Config& config);

}  // namespace vit
