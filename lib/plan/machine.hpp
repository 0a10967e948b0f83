// What the planner knows of a cluster. docs/planner.md explains each key of its file.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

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
    std::vector<double> product_gflops;  // for each of `product_sizes`
    double attention_gflops = 0;
    std::optional<double> peak_gflops;  // of a data sheet
  };
  struct Cpu {
    double spare_core_gain = 0.9;  // what the cores of an absent rank add, against that rank
    bool bf16_products = false;    // whether there are instructions for them
    bool always_packs = false;     // f32 weights, and not only those that a step uses again
  };

  std::string description;
  Device device = Device::cpu;
  Index ranks_per_host = 1;
  double memory_gib = 0;
  double operation_us = 0;
  double memory_gb_per_second = 0;
  double dropout_giga_per_second = 0;
  std::vector<Index> product_sizes;  // ascending sides of square products
  std::array<Rates, kPrecisions.size()> rates;
  Link within_host;
  Link between_hosts;
  Cpu cpu;

  Rates& at(Precision precision) { return rates.at(static_cast<std::size_t>(precision)); }
  const Rates& at(Precision precision) const { return rates.at(static_cast<std::size_t>(precision)); }

  // Of an [m, k] by [k, n] product: the rate of the square one that has as many FLOPs for each element.
  double product_flops(Precision precision, Index m, Index k, Index n) const;

  // Without a data sheet's figure, the best rate of a product.
  double peak_flops(Precision precision) const;

  // A GPU keeps its figures. CPU ranks divide the same host's cores, memory and network.
  Machine with_ranks_per_host(int ranks) const;

  // As a job of this size finds it. CPU ranks that do not fill a host share its spare cores and memory.
  Machine for_job(int ranks) const;
  double speedup(Index slots) const { return 1 + static_cast<double>(slots - 1) * cpu.spare_core_gain; }
  void scale_rates(double factor);

  Index memory_bytes() const { return static_cast<Index>(memory_gib * 0x1p30); }
  std::string to_yaml() const;
};

// `parallel.machine`, which is a shipped machine's name or a file. Without it, the shipped one that suits the device.
Machine find_machine(const Config& config);

}  // namespace vit
