#include "lib/comm/memory.hpp"

#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

TEST_CASE("the lowest limit of a control group and those above it counts", "[comm]") {
  const TempFolder mount;
  for (const char* group : {"/job/step/task", "/job/other", "/memory"})
    std::filesystem::create_directories(mount.path() + group);
  const auto limit = [&](const std::string& membership) {
    return cgroup_limit(mount.write("membership", membership), mount.path());
  };
  mount.write("job/step/task/memory.max", "max\n");
  CHECK_FALSE(limit("0::/job/step/task\n"));
  mount.write("job/step/memory.max", "9000\n");
  mount.write("job/memory.max", "5000\n");
  CHECK(limit("0::/job/step/task\n").value().bytes == 5000);
  CHECK(limit("0::/job/step/task\n").value().group == limit("0::/job/other\n").value().group);
  mount.write("job/other/memory.max", "4000\n");
  CHECK(limit("0::/job/step/task\n").value().group != limit("0::/job/other\n").value().group);

  mount.write("memory/memory.limit_in_bytes", "7000\n");  // version 1, as a container sees it
  CHECK(limit("5:cpu,cpuacct:/job\n4:memory:/docker/abc\n0::/\n").value().bytes == 7000);
}

}  // namespace
}  // namespace vit::test
