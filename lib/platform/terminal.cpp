#include "lib/platform/terminal.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "lib/platform/launcher.hpp"

namespace vit {

bool output_is_terminal() {
  const char* term = std::getenv("TERM");
  if (isatty(STDOUT_FILENO) == 0 || term == nullptr || std::string_view(term) == "dumb") return false;
  if (!is_under_mpirun()) return true;
  std::error_code unreadable;
  const std::string target = std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", mpirun_pid()), unreadable);
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
}

std::size_t terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace vit
