#pragma once

#include <functional>
#include <map>
#include <memory>

#include "lib/comm/group.hpp"
#include "lib/mesh/mesh.hpp"

namespace vit {

// Joins the given ranks, all of which must call it together.
using Connect = std::function<std::unique_ptr<Transport>(const std::vector<int>& ranks)>;

// One rank's groups. Each is connected when it is first asked for, so its members must ask in the same order.
class Groups {
 public:
  // An empty `connect` gives groups that only count.
  Groups(const Place& place, Connect connect) : place_(place), connect_(std::move(connect)) {}

  Group& over(const Axes& axes) {
    const Axes key = place_.mesh().canonical(axes);
    if (const auto found = groups_.find(key); found != groups_.end()) return found->second;
    Transport* transport = nullptr;
    std::unique_ptr<CollectiveLog> log;
    if (connect_ && !key.empty()) {
      transport = transports_.emplace_back(connect_(place_.members(key))).get();
      log = std::make_unique<CollectiveLog>(place_.mesh().name(key), place_.members(key));
    }
    return groups_.try_emplace(key, place_.mesh().size(key), place_.index(key), transport, std::move(log))
        .first->second;
  }

  const std::map<Axes, Group>& all() const { return groups_; }

  void advance() {
    for (const auto& transport : transports_) transport->advance();
  }

  void reset_counts() {
    for (auto& [axes, group] : groups_) group.reset_count();
  }

 private:
  Place place_;
  Connect connect_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::map<Axes, Group> groups_;
};

}  // namespace vit
