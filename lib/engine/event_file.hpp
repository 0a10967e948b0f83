// TensorBoard's event file: protocol buffers in TFRecord frames. Scalars and text need so little of either that it is
// written here.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lib/base/file.hpp"

namespace vit {

// A run that continues adds its earlier events again, and then cuts off the rest. Those that the file already has keep
// their place and their time, so a TensorBoard that is open reads on, and no step is there twice.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<std::string, double>>;
  using Texts = std::vector<std::pair<std::string, std::string>>;

  explicit EventFile(const std::string& path);  // creates it if need be

  void add(Index step, const Scalars& scalars, const Texts& texts = {});  // the events of one step share a time
  void cut();

 private:
  void put(const std::string& fields);

  File file_;
  Index old_end_;  // of what an earlier launch wrote
  Index end_ = 0;
  Index step_ = 0;
  double time_;  // seconds since 1970
};

}  // namespace vit
