// Runs a fuzz target as a property test, on a fixed series of mutations of its seeds. VIT_TEST_SEED picks another.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cstdlib>
#include <random>

#include "lib/base/error.hpp"
#include "tests/fuzz/target.hpp"

namespace vit::fuzz {
namespace {

constexpr int kMutants = 3000;

class Mutator {
 public:
  Mutator(std::vector<std::string> seeds, std::uint64_t seed) : seeds_(std::move(seeds)), random_(seed) {}

  std::string next() {
    std::string bytes = seeds_[below(seeds_.size())];
    for (std::size_t changes = 1 + below(3); changes > 0; --changes) change(bytes);
    return bytes;
  }

 private:
  std::size_t below(std::size_t count) { return random_() % count; }

  // Headers lie near the ends of a file, so most changes go there.
  std::size_t place_in(const std::string& bytes) {
    const std::size_t distance = below(std::min(bytes.size(), std::size_t{64} << (2 * below(6))) + 1);
    return below(2) == 0 ? distance : bytes.size() - distance;
  }

  void change(std::string& bytes) {
    constexpr std::array kExtremes{"\xFF\xFF\xFF\x7F", "\xFF\xFF\xFF\xFF", "-1", "9223372036854775807", "1e300", "0"};
    const std::string& other = seeds_[below(seeds_.size())];
    const std::size_t at = place_in(bytes);
    switch (below(6)) {
      case 0: bytes.replace(at, 1, 1, static_cast<char>(below(256))); break;
      case 1: bytes.replace(at, 1, other.substr(place_in(other), 1)); break;
      case 2: bytes.replace(at, below(5), kExtremes.at(below(kExtremes.size()))); break;
      case 3: bytes.insert(at, other.substr(place_in(other), 1 + below(32))); break;
      case 4: bytes.erase(at, 1 + below(16)); break;
      default: bytes.resize(at);
    }
  }

  std::vector<std::string> seeds_;
  std::mt19937_64 random_;
};

bool is_accepted(const std::string& bytes) {
  try {
    try_input(bytes);
    return true;
  } catch (const InputError&) {
    return false;
  } catch (const std::exception&) {
    fmt::print(stderr, "the input, in hexadecimal: {:02x}\n",
               fmt::join(std::vector<unsigned char>(bytes.begin(), bytes.end()), ""));
    throw;
  }
}

void run() {
  for (const std::string& seed : seeds()) try_input(seed);
  const char* seed = std::getenv("VIT_TEST_SEED");
  Mutator mutator(seeds(), seed == nullptr ? 1 : std::stoull(seed));
  int accepted = 0;
  for (int i = 0; i < kMutants; ++i) accepted += is_accepted(mutator.next()) ? 1 : 0;
  fmt::print("{} of {} mutants were accepted\n", accepted, kMutants);
  require(accepted < kMutants, "some mutants are refused");
}

}  // namespace
}  // namespace vit::fuzz

int main() try {
  vit::fuzz::run();
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
