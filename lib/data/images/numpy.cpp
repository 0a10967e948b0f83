#include "lib/data/images/numpy.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

#include "lib/base/text.hpp"

namespace vit {
namespace {

using Kind = PickledValue::Kind;

constexpr std::size_t kMostDims = 32;

// A value of no kind stands for one that is missing, so a damaged pickle fails the check of the kind that follows.
const PickledValue& item(const PickledValue& value, std::size_t index) {
  static const PickledValue missing;
  return index < value.items.size() ? *value.items[index] : missing;
}
const PickledValue& arguments(const PickledValue& call) { return item(call, 0); }
const PickledValue& state(const PickledValue& call) { return item(call, 1); }

bool calls(const PickledValue& value, PickledFunction function) {
  return value.kind == Kind::call && value.function == function;
}

Index width_of(const std::string& dtype) { return dtype[1] - '0'; }

// dtype("u1", ...), with the state (version, byte order, ...).
std::string read_dtype(const Pickle& pickle, const PickledValue& value, const std::string& what) {
  if (!calls(value, PickledFunction::dtype)) pickle.file().refuse(what + " has no dtype");
  std::string name = pickle.text(item(arguments(value), 0));
  const bool is_integer =
      name.size() == 2 && (name[0] == 'u' || name[0] == 'i') && std::string_view("1248").find(name[1]) < 4;
  if (!is_integer) pickle.file().refuse(fmt::format("{} has the dtype '{}', not integers", what, printable(name)));
  if (pickle.text(item(state(value), 1)) == ">") pickle.file().refuse(what + " is big-endian");
  return name;
}

Index decode(const std::string& dtype, const char* bytes) {
  Index value = 0;
  std::memcpy(&value, bytes, width_of(dtype));
  const Index spare = 64 - 8 * width_of(dtype);
  return dtype[0] == 'i' ? value << spare >> spare : value;
}

// A Python int, or scalar(dtype, bytes).
Index read_integer(const Pickle& pickle, const PickledValue& value, const std::string& what) {
  if (value.kind == Kind::integer) return value.integer;
  if (calls(value, PickledFunction::scalar)) {
    const std::string dtype = read_dtype(pickle, item(arguments(value), 0), what);
    const std::string bytes = pickle.text(item(arguments(value), 1));
    if (std::ssize(bytes) == width_of(dtype)) return decode(dtype, bytes.data());
  }
  pickle.file().refuse(what + " has an item that is not an integer");
}

}  // namespace

// Protocol 5 has _frombuffer(bytes, dtype, shape, order). Earlier ones have _reconstruct(...), with the state
// (version, shape, dtype, is in Fortran order, bytes).
PickledArray read_array(const Pickle& pickle, const PickledValue& value, const std::string& what) {
  const Extent& file = pickle.file();
  const bool from_buffer = calls(value, PickledFunction::from_buffer);
  if (!from_buffer && !calls(value, PickledFunction::reconstruct)) file.refuse(what + " is not a NumPy array");
  const PickledValue& parts = from_buffer ? arguments(value) : state(value);
  const PickledValue& shape = item(parts, from_buffer ? 2 : 1);
  PickledArray array{.dtype = read_dtype(pickle, item(parts, from_buffer ? 1 : 2), what),
                     .bytes = item(parts, from_buffer ? 0 : 4).bytes};
  if (from_buffer ? pickle.text(item(parts, 3)) != "C" : item(parts, 3).integer != 0)
    file.refuse(what + " is not stored row by row; save it after numpy.ascontiguousarray");

  Index bytes = width_of(array.dtype);
  bool sound = shape.kind == Kind::list && shape.items.size() <= kMostDims;
  for (std::size_t i = 0; sound && i < shape.items.size(); ++i) {
    const Index size = array.shape.emplace_back(read_integer(pickle, *shape.items[i], "the shape of " + what));
    sound = size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!sound || bytes != array.bytes.size())
    file.refuse(fmt::format("{} has {} bytes, which do not make the shape {}", what, array.bytes.size(), array.shape));
  return array;
}

std::vector<Index> read_integers(const Pickle& pickle, const PickledValue& value, Index count,
                                 const std::string& what) {
  const auto check_count = [&](Index found) {
    if (found != count) pickle.file().refuse(fmt::format("{} has {} items, not {}", what, found, count));
  };
  std::vector<Index> integers;
  if (value.kind == Kind::list) {
    check_count(std::ssize(value.items));
    for (const PickledValue* each : value.items) integers.push_back(read_integer(pickle, *each, what));
  } else {
    const PickledArray array = read_array(pickle, value, what);
    const Index width = width_of(array.dtype);
    check_count(array.bytes.size() / width);
    const std::string bytes = pickle.file().text(array.bytes);
    for (Index i = 0; i < count; ++i) integers.push_back(decode(array.dtype, &bytes[i * width]));
  }
  return integers;
}

}  // namespace vit
