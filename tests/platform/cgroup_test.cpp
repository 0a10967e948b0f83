#include "lib/platform/cgroup.hpp"

#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

TEST_CASE("the lowest limit of a control group and those above it counts", "[platform]") {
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

TEST_CASE("the lowest CPU quota of a control group and those above it counts", "[platform]") {
  const TempFolder mount;
  for (const char* group : {"/pod/container", "/cpu,cpuacct", "/cpuset"})
    std::filesystem::create_directories(mount.path() + group);
  const auto quota = [&](const std::string& membership) {
    return cpu_quota(mount.write("membership", membership), mount.path());
  };
  mount.write("pod/container/cpu.max", "max 100000\n");
  CHECK_FALSE(quota("0::/pod/container\n"));
  mount.write("pod/cpu.max", "125000 50000\n");
  CHECK(quota("0::/pod/container\n").value().millicpus == 2500);

  const std::string version_1 = "6:cpuset:/\n5:cpu,cpuacct:/docker/abc\n0::/\n";
  mount.write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  mount.write("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  CHECK_FALSE(quota(version_1));
  mount.write("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  CHECK(quota(version_1).value().millicpus == 500);
}

}  // namespace
}  // namespace vit::test
