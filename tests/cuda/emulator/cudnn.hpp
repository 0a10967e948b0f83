// cuDNN's backend takes a graph of operations as nested descriptors, each a bag of attributes.
#pragma once

#include <cudnn.h>

#include <cstring>
#include <map>
#include <vector>

#include "tests/cuda/emulator/machine.hpp"

namespace vit::emulator {

struct Descriptor {
  struct Attribute {
    std::int64_t count = 0;
    std::vector<char> bytes;
    std::vector<Descriptor> children;
  };

  cudnnBackendDescriptorType_t type{};
  std::map<cudnnBackendAttributeName_t, Attribute> attributes;
  bool finalized = false;

  bool has(cudnnBackendAttributeName_t name) const { return attributes.contains(name); }
  const Descriptor& child(cudnnBackendAttributeName_t name) const { return attributes.at(name).children.at(0); }

  template <class T>
  std::vector<T> list(cudnnBackendAttributeName_t name) const {
    const Attribute& attribute = attributes.at(name);
    std::vector<T> values(attribute.count);
    require(attribute.bytes.size() == values.size() * sizeof(T),
            "a cuDNN attribute has the wrong type");  // NOLINT(bugprone-sizeof-expression)
    std::memcpy(static_cast<void*>(values.data()), attribute.bytes.data(), attribute.bytes.size());
    return values;
  }

  template <class T>
  T value(cudnnBackendAttributeName_t name) const {
    return list<T>(name).at(0);
  }

  bool flag(cudnnBackendAttributeName_t name) const { return has(name) && value<char>(name) != 0; }
};

// Checks the operations against the manual's rules for fused attention, and returns the work of computing them.
std::function<void()> bind_graph(const std::vector<Descriptor>& operations,
                                 const std::map<std::int64_t, void*>& pointers);

}  // namespace vit::emulator
