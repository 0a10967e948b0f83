#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels/arena.hpp"

namespace vit {

// Tables in f32 that layers share and that never change, such as the angles of a rotary embedding.
class Constants {
 public:
  using Values = std::function<std::vector<float>()>;

  Constants(Backend& backend, Storage& storage) : backend_(backend), storage_(storage) {}

  // Layers that give one name get one table. It holds its values once `fill` has been called.
  Tensor table(const std::string& name, Index rows, Index cols, Values values) {
    const auto [entry, is_new] = tables_.try_emplace(name);
    if (is_new) unfilled_.emplace_back(entry->second = storage_.take(rows, cols, DType::f32), std::move(values));
    return entry->second;
  }

  void fill() {
    for (const auto& [table, values] : unfilled_) backend_.run(Upload{values().data(), table});
    unfilled_.clear();
  }

 private:
  Backend& backend_;
  Storage& storage_;
  std::map<std::string, Tensor> tables_;
  std::vector<std::pair<Tensor, Values>> unfilled_;
};

}  // namespace vit
