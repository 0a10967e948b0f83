#include "lib/data/loader.hpp"

#include <chrono>
#include <utility>

#include "lib/base/error.hpp"

namespace vit {

Loader::Loader(std::unique_ptr<BatchSource> source, Phase phase, Needs needs, Together together)
    : source_(std::move(source)),
      phase_(phase),
      needs_(std::move(needs)),
      together_(source_->may_find_damage() ? std::move(together) : nullptr) {}

const Batch& Loader::get(Index number) {
  const auto finish = [&] {
    if (reading_.valid()) reading_.get();
    if (ahead_number_ != number) read_ahead(number);
  };
  try {
    together_ ? together_(finish) : finish();
  } catch (const InputError& error) {
    if (together_) throw;
    throw std::runtime_error(error.what());  // other ranks do not know of this
  }
  std::swap(current_, ahead_);
  ahead_number_ = phase_ == Phase::training || number + 1 < batches_per_epoch() ? number + 1 : -1;
  if (ahead_number_ > 0) reading_ = std::async(std::launch::async, [this] { read_ahead(ahead_number_); });
  return current_;
}

const Batch* Loader::peek() const {
  if (!reading_.valid()) return nullptr;
  reading_.wait();
  return ahead_.number == ahead_number_ ? &ahead_ : nullptr;
}

void Loader::read_ahead(Index number) {
  ahead_.number = -1;  // until it is whole
  const auto start = std::chrono::steady_clock::now();
  source_->read(number, needs_, ahead_);
  ahead_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  ahead_.number = number;
}

}  // namespace vit
