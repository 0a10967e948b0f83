// What libFuzzer calls.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "lib/base/error.hpp"
#include "tests/fuzz/target.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* corpus = std::getenv("VIT_FUZZ_CORPUS");
  if (corpus == nullptr) return 0;
  int number = 0;
  for (const std::string& seed : vit::fuzz::seeds())
    std::ofstream(std::filesystem::path(corpus) / ("seed_" + std::to_string(++number)), std::ios::binary) << seed;
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) try {
  vit::fuzz::try_input({bytes, bytes + size});
  return 0;
} catch (const vit::InputError&) {
  return 0;
}
