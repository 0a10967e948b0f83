// Passes any value that nlohmann's library can store between the ranks' hosts. It travels as CBOR, in which a file's
// name need not be UTF-8. All ranks call these functions, and throw together if `make` throws on any.
#pragma once

#include <nlohmann/json.hpp>

#include "lib/comm/world.hpp"

namespace vit {

template <class Make, class Value = std::invoke_result_t<Make>>
Value made_on_rank_0(const World& world, const Make& make) {
  std::string bytes;
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() == 0) nlohmann::json::to_cbor(make(), bytes);
  });
  world.broadcast(bytes);
  return nlohmann::json::from_cbor(bytes).get<Value>();
}

// Each rank makes a list, and rank 0 gets them joined in the order of the ranks.
template <class Make, class List = std::invoke_result_t<Make>>
List joined_on_rank_0(const World& world, const Make& make) {
  std::string bytes;
  world.run_or_fail_on_all_ranks([&] { nlohmann::json::to_cbor(make(), bytes); });
  List all;
  for (const std::string& part : world.gather(bytes))
    std::ranges::move(nlohmann::json::from_cbor(part).get<List>(), std::inserter(all, all.end()));
  return all;
}

template <class Make>
auto joined_on_all_ranks(const World& world, const Make& make) {
  auto all = joined_on_rank_0(world, make);
  return made_on_rank_0(world, [&] { return std::move(all); });
}

}  // namespace vit
