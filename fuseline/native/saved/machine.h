// What a saved model asks of the machine: its instruction sets, and the cores that the process may use.
#pragma once
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "simd/vec.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fl {

// By its name in /proc/cpuinfo. The processor itself is asked, as that file is wrong under an emulator.
inline bool has_feature(const char* name) {
#if defined(__x86_64__)
  constexpr unsigned SAVES_REGISTERS = 1 << 27, YMM = 0x06, ZMM = 0xe6;
  unsigned unused, basic = 0, extended = 0, saved = 0;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
  if (basic & SAVES_REGISTERS) asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const struct {
    const char* name;
    unsigned word, bit, registers;  // the operating system must save those
  } features[] = {
      {"fma", basic, 12, YMM},          {"f16c", basic, 29, YMM},        {"avx2", extended, 5, YMM},
      {"avx512f", extended, 16, ZMM},   {"avx512dq", extended, 17, ZMM}, {"avx512bw", extended, 30, ZMM},
      {"avx512vl", extended, 31, ZMM},
  };
  for (const auto& feature : features)
    if (!strcmp(feature.name, name))
      return feature.word >> feature.bit & 1 && (saved & feature.registers) == feature.registers;
#endif
  return false;
}

// How many of the two numbers the file starts with.
inline int read_numbers(const char* folder, const char* name, i64& first, i64& second) {
  char path[4200];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "re");
  if (!file) return 0;
  const int count = fscanf(file, "%ld %ld", &first, &second);
  fclose(file);
  return count;
}

// The least quota of a control group and those above it, in whole cores. A container sees only the root.
inline i64 limited(i64 cores, const char* root, const char* group) {
  char folder[4096];
  snprintf(folder, sizeof folder, "%s%s", root, group);
  for (char* end = strchr(folder, 0); end >= folder + strlen(root); end = strrchr(folder, '/')) {
    *end = 0;
    i64 quota, period, unused;
    const bool has_quota = read_numbers(folder, "cpu.max", quota, period) == 2 ||
                           (read_numbers(folder, "cpu.cfs_quota_us", quota, unused) == 1 &&
                            read_numbers(folder, "cpu.cfs_period_us", period, unused) == 1);
    if (has_quota && quota > 0 && period > 0) cores = lesser(cores, greater(quota / period, i64(1)));
  }
  return cores;
}

// Threads past a quota would be stopped in turn, and the others would wait for them at each barrier.
inline i64 usable_cores(const char* groups_file = "/proc/self/cgroup", const char* root = "/sys/fs/cgroup") {
  cpu_set_t allowed[8];
  i64 cores = sched_getaffinity(0, sizeof allowed, allowed) ? 1 : CPU_COUNT_S(sizeof allowed, allowed);
  FILE* groups = fopen(groups_file, "re");
  if (!groups) return cores;
  // A line is "0::/path" in version 2 of control groups, and "3:cpu,cpuacct:/path" in version 1.
  for (char line[2048], mount[2400]; fgets(line, sizeof line, groups);) {
    line[strcspn(line, "\n")] = 0;
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : nullptr;
    if (!group) continue;
    *group++ = 0;
    snprintf(mount, sizeof mount, "%s%s%s", root, *controllers ? "/" : "", controllers);
    if (!*controllers || strstr(controllers, "cpu")) cores = limited(cores, mount, group);
  }
  fclose(groups);
  return cores;
}

}  // namespace fl
