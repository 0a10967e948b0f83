#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kernels/interface.hpp"
#include "kernels/ops.hpp"

namespace vit {

inline constexpr Index kAlignment = 256;  // bytes; what cuBLASLt assumes, and a multiple of every cache line

using Buffer = std::unique_ptr<std::byte, void (*)(void*)>;

// Runs work that gives the same operations and traffic every time, with no Upload or Download among them. A replay does
// not call `work`.
using CapturedGraph = std::function<void(const std::function<void()>& work)>;

// A device: memory, and operations on it that take effect in the order in which they are given.
class Backend : public Interface {
 public:
  virtual std::string description() const = 0;
  virtual bool accelerates(Precision precision) const = 0;  // whether its matmuls have instructions of their own
  virtual Buffer allocate(Index bytes) = 0;                 // zeroed, aligned, and never null
  virtual void run(const Op& op) = 0;

  // A device may capture such work the first time, as a CUDA graph, and replay it at less cost.
  virtual CapturedGraph captured_graph() {
    return [](const std::function<void()>& work) { work(); };
  }

  // Runs a training step, and may then time its matmuls again to find their fastest algorithms. That leaves zeros in
  // all that they write. All ranks call this together.
  virtual void autotune(const std::function<void()>& step) { step(); }

  // Whether a convolution's operands may have this type. Others are widened to f32 first.
  virtual bool convolves(DType operands) const { return operands == DType::f32; }

  // A device may start an upload beside the operations so far. The source is free at once, and `take_prefetched` then
  // stands for the Upload.
  virtual bool prefetches() const { return false; }
  virtual void prefetch(const void* /*from*/, Index /*bytes*/) {}
  virtual void take_prefetched(const Tensor& /*to*/) {}

  // The bytes of a data set that are worth keeping in the device's memory.
  virtual Index room_for_data() const { return 0; }
};

// Holds no memory and computes nothing. A step on it is a dry run, which shows what a real one needs.
class DryBackend final : public Backend {
 public:
  std::string description() const override { return "none"; }
  bool accelerates(Precision /*precision*/) const override { return false; }
  Buffer allocate(Index /*bytes*/) override {
    return {reinterpret_cast<std::byte*>(kAlignment), [](void*) {}};  // NOLINT(performance-no-int-to-ptr): never read
  }
  void run(const Op& /*op*/) override {}
};

}  // namespace vit
