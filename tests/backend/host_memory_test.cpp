#include "backend/host_memory.h"

#include <gtest/gtest.h>

#include "support/models.h"

namespace hysparse::test {
namespace {

int64_t free_with(const std::vector<std::pair<std::string, std::string>>& files) {
  const ScratchFolder root;
  std::filesystem::create_directories(root.path() / "proc/self");
  write_file(root.path() / "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n");
  write_file(root.path() / "proc/self/status", "Name: test\nRssAnon: 10 kB\n");
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    write_file(root.path() / name, text);
  }
  return free_host_bytes(root.path());
}

TEST(HostMemory, IsWhatEveryContainerHasLeft) {
  EXPECT_EQ(free_with({{"sys/fs/cgroup/memory.max", "max\n"}}), 1024000);
  EXPECT_EQ(free_with({{"sys/fs/cgroup/memory.max", "700000\n"}}), 700000 - 10240);
  EXPECT_EQ(
      free_with({{"proc/self/cgroup", "0::/pod/app\n"},
                 {"sys/fs/cgroup/pod/app/memory.max", "900000\n"},
                 {"sys/fs/cgroup/pod/memory.max", "700000\n"},
                 {"sys/fs/cgroup/pod/memory.current", "500000\n"},
                 {"sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 100000\nactive_file 50000\n"}}),
      350000);
  EXPECT_EQ(
      free_with({{"proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/a\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "700000\n"},
                 {"sys/fs/cgroup/memory/memory.usage_in_bytes", "800000\n"},
                 {"sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 300000\n"}}),
      200000);
}

}  // namespace
}  // namespace hysparse::test
