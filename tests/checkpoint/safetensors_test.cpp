#include <cmath>

#include "lib/checkpoint/hub_layout.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

// Two heads of two features, for four inputs.
HubMapping qkv_mapping(const HubLayout& hub) {
  return HubMapping({.name = "qkv", .kind = ParameterSpec::Kind::matrix, .rows = {4}, .cols = {2, 6}, .hub = hub});
}

// The tensor, the first element there, and the first in the shard.
using Runs = std::vector<std::tuple<std::string, Index, Index>>;

// Of the second head's columns, for inputs 1 and 2.
Runs runs_of_a_shard(const HubMapping& mapping) {
  Runs runs;
  for (const auto& run : mapping.runs({1, 3}, {6, 12})) runs.emplace_back(*run.tensor, run.first, run.in_shard.begin);
  return runs;
}

TEST_CASE("fused QKV lies in the file as three transposed matrices", "[checkpoint]") {
  const HubMapping mapping = qkv_mapping({.parts = {{"q", 2}, {"k", 2}, {"v", 2}}});
  CHECK(mapping.tensors() == std::map<std::string, Shape>{{"q", {4, 4}}, {"k", {4, 4}}, {"v", {4, 4}}});
  // The shard lies in rows 2 and 3 of each matrix.
  CHECK(runs_of_a_shard(mapping) ==
        Runs{{"q", 9, 0}, {"q", 13, 2}, {"k", 9, 4}, {"k", 13, 6}, {"v", 9, 8}, {"v", 13, 10}});
  CHECK(mapping.to_file_order({1, 2, 3, 4, 5, 6}, {0, 2}, {0, 3}) == std::vector<float>{1, 4, 2, 5, 3, 6});
}

TEST_CASE("GPT-2's QKV lies in the file as one matrix, with all of Q before K and V", "[checkpoint]") {
  const HubMapping mapping = qkv_mapping({.parts = {{"c", 2, 0}, {"c", 2, 4}, {"c", 2, 8}}, .transposed = false});
  CHECK(mapping.tensors() == std::map<std::string, Shape>{{"c", {4, 12}}});
  CHECK(runs_of_a_shard(mapping) ==
        Runs{{"c", 14, 0}, {"c", 18, 2}, {"c", 22, 4}, {"c", 26, 6}, {"c", 30, 8}, {"c", 34, 10}});
  CHECK(mapping.to_file_order({1, 2, 3, 4, 5, 6}, {0, 2}, {0, 3}) == std::vector<float>{1, 2, 3, 4, 5, 6});
}

TEST_CASE("a safetensors file round-trips, and a faulty one is refused", "[checkpoint]") {
  const TempFolder folder;
  const std::string path = folder.path() + "/model.safetensors";
  const std::vector<float> values{1, 2, 3, 4, 5, 6};
  SafetensorsWriter(path, {{"a", {1}}, {"b", {2, 3}}}).write("b", 0, values);
  std::vector<float> tail(2);
  SafetensorsReader(path).read("b", 4, tail);
  CHECK(tail == std::vector<float>{5, 6});

  const auto error = [&](const std::string& name, const Shape& shape) {
    return input_error([&] { SafetensorsReader(path).expect(name, shape); });
  };
  CHECK(error("b", {2, 3}) == "(no error)");
  CHECK(has(error("b", {3, 2}), "tensor b has shape [2, 3], but the config makes it [3, 2]"));
  CHECK(has(error("c", {1}), "tensor c is missing"));
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  CHECK(has(error("a", {1}), "cut short"));
  folder.write("model.safetensors", "<html>not found</html>");
  CHECK(has(error("a", {1}), "not a safetensors file"));
  folder.write("model.safetensors", std::string("\x07\0\0\0\0\0\0\0", 8) + R"({"a":1})");
  CHECK(has(error("a", {1}), "header is damaged"));
}

TEST_CASE("16-bit tensors are read as the numbers that they hold", "[checkpoint]") {
  const TempFolder folder;
  const std::string header = R"({"a": {"dtype": "F16", "shape": [6], "data_offsets": [0, 12]},)"
                             R"( "b": {"dtype": "BF16", "shape": [2], "data_offsets": [12, 16]}})";
  const auto length = std::ssize(header);
  const std::array<std::uint16_t, 8> bits{0, 0xC100, 0x0001, 0x7BFF, 0xFC00, 0x7E00, 0x3F80, 0xC049};
  const SafetensorsReader file(folder.write("f", std::string(reinterpret_cast<const char*>(&length), 8) + header +
                                                     std::string(reinterpret_cast<const char*>(bits.data()), 16)));
  std::vector<float> values(5);
  file.read("a", 1, values);
  CHECK(std::isnan(values.back()));
  values.pop_back();
  CHECK(values == std::vector<float>{-2.5F, 0x1p-24F, 65504, -INFINITY});
  values.resize(2);
  file.read("b", 0, values);
  CHECK(values == std::vector<float>{1, -3.140625F});
}

TEST_CASE("a safetensors header's sizes are checked before they are used", "[checkpoint]") {
  const TempFolder folder;
  const auto write = [&](const std::string& header) {
    const auto length = std::ssize(header);
    return folder.write("f", std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(16, '\0'));
  };
  const auto tensor = [](const std::string& name, const std::string& shape, const std::string& offsets) {
    return '"' + name + R"(": {"dtype": "F32", "shape": [)" + shape + R"(], "data_offsets": [)" + offsets + "]}";
  };
  const std::string good = tensor("a", "2", "0, 8");
  const std::vector<std::array<std::string, 2>> cases{
      {good + "," + tensor("b", "0", "4, 4"), "(no error)"},
      {good + "," + tensor("b", "2", "4, 12"), "tensors a and b overlap"},
      {good + "," + tensor("a", "2", "8, 16"), "the key \"a\" is a duplicate"},
      {tensor("a", "2", "0, 12"), "has 12 bytes, not 8"},
      {tensor("a", "2", "12, 20"), "lies outside the file"},
      {tensor("a", "2.5", "0, 8"), "tensor a needs a dtype, a shape and two data_offsets"},
      {tensor("a", "-2", "0, 8"), "tensor a needs"},
      {tensor("a", "2", "0, 1e300"), "tensor a needs"},
      {tensor("a", "2", "18446744073709551608, 0"), "tensor a needs"},
      {tensor("a", "2", "0, 8, 9"), "tensor a needs"},
  };
  for (const auto& row : cases) {
    const std::string error = input_error([&] { SafetensorsReader(write("{" + row[0] + "}")).expect("a", {2}); });
    INFO(row[0] << " gave: " << error);
    CHECK(has(error, row[1]));
  }

  // The product of these sizes is 0 in 64 bits.
  const Shape vast{Index{1} << 32U, Index{1} << 32U};
  const SafetensorsReader file(write("{" + good + "," + tensor("b", "4294967296, 4294967296", "8, 8") + "}"));
  CHECK(has(input_error([&] { file.expect("b", vast); }), "too large for any file"));
  CHECK(has(input_error([&] { SafetensorsWriter(folder.path() + "/g", {{"b", vast}}); }), "too large for any file"));
  std::vector<float> values(2);
  CHECK(has(input_error([&] { file.read("a", 1, values); }), "too short to hold 2 values from index 1"));
}

}  // namespace
}  // namespace vit::test
