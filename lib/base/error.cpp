#include "lib/base/error.hpp"

#include <system_error>

namespace vit {

std::string explain(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "out of memory";
  // All that std::thread and std::async say when they fail.
  if (error.what() != std::make_error_code(std::errc::resource_unavailable_try_again).message()) return error.what();
  return "cannot start a thread, because of ulimit -u, ulimit -v or a container's limit on processes. Raise that "
         "limit, "
         "or use fewer ranks, a lower OMP_NUM_THREADS or a lower data.threads";
}

}  // namespace vit
