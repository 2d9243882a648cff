#include "gpu/emulator/traffic.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "gpu/emulator/lane.h"

namespace bt::gpu::emulator {
namespace {

constexpr int kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

// Each lane's address, or 0 if it takes no part.
using Instruction = std::array<uintptr_t, kLanes>;

struct Site {
  int bytes;
  bool shared;
  size_t made[kLanes];
  std::vector<Instruction> instructions;
};

std::map<std::string, Traffic> traffic;
Traffic* current;
std::map<std::pair<const void*, int>, Site> sites;

void count_sectors(const Instruction& addresses, int bytes) {
  std::set<uintptr_t> distinct(addresses.begin(), addresses.end()), sectors;
  distinct.erase(0);
  for (const uintptr_t address : distinct) sectors.insert(address / kSectorBytes);
  current->bytes += i64(distinct.size()) * bytes;
  current->sectors += sectors.size();
}

// A turn serves 128 bytes, so lanes that take 8 or 16 bytes go in groups of 16 or 8. Lanes may share a word.
void count_conflicts(const Instruction& addresses, int bytes) {
  const int group = kBanks * kBankBytes / std::max(bytes, kBankBytes);
  for (int first = 0; first < kLanes; first += group) {
    std::set<uintptr_t> words[kBanks];
    for (int lane = first; lane < first + group; ++lane) {
      for (int i = 0; addresses[lane] && i < bytes; i += kBankBytes)
        words[(addresses[lane] + i) / kBankBytes % kBanks].insert((addresses[lane] + i) / kBankBytes);
    }
    size_t turns = 1;
    for (const std::set<uintptr_t>& bank : words) turns = std::max(turns, bank.size());
    current->bank_conflicts += turns - 1;
  }
}

}  // namespace

std::map<std::string, Traffic> take_traffic() { return std::exchange(traffic, {}); }

void count_launch(const char* kernel, i64 blocks) {
  sites.clear();
  current = &traffic[kernel];
  current->blocks += blocks;
}

void count_access(const void* from, int lane, const void* address, int bytes, bool shared) {
  Site& site = sites[{from, 2 * bytes + shared}];
  site.bytes = bytes;
  site.shared = shared;
  const size_t n = site.made[lane]++;
  if (n == site.instructions.size()) site.instructions.emplace_back();
  site.instructions[n][lane] = reinterpret_cast<uintptr_t>(address);
}

void end_accesses() {
  for (const auto& [key, site] : sites) {
    for (const Instruction& addresses : site.instructions)
      (site.shared ? count_conflicts : count_sectors)(addresses, site.bytes);
  }
  sites.clear();
}

}  // namespace bt::gpu::emulator
