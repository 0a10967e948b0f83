#include "lib/data/images/pickle.hpp"

#include <fmt/format.h>

#include <map>

#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using Kind = PickledValue::Kind;

// No step makes more than one value, so this bounds memory too. A batch of CIFAR-10 takes about 30,000.
constexpr Index kMostSteps = 4'000'000;
constexpr Index kLongestName = 256;
constexpr Index kWindowBytes = 1 << 16;

std::string start_of(const PickledValue& string, const Extent& file) {
  return file.text(string.bytes.overlap({0, string.bytes.begin + kLongestName}));
}

// Comments give the opcodes' names in Python's pickletools.
class Machine {
 public:
  Machine(const Extent& file, std::deque<PickledValue>& values) : file_(file), values_(values) {}

  const PickledValue* run() {
    if (const std::string start = file_.text({0, 512}); !start.starts_with('\x80')) {
      const std::string kind = start.empty() ? "an empty file" : recognise(start);
      file_.refuse("this is not a pickle of protocol 2 or later" + (kind.empty() ? "" : " but " + kind));
    }
    for (Index steps = 0; steps < kMostSteps; ++steps) {
      opcode_at_ = at_;
      const unsigned char opcode = byte();
      if (opcode == '.') return pop();  // STOP
      step(opcode);
    }
    refuse(fmt::format("is over the limit of {} steps", format_count(kMostSteps)));
  }

 private:
  void step(unsigned char opcode) {
    switch (opcode) {
      case 0x80: return check_protocol(number(1));  // PROTO
      case 0x95: number(8); return;                 // FRAME, a hint for buffering

      case 'N': return push({});                                 // NONE
      case 'G': skip(8); return push({});                        // BINFLOAT
      case 0x88: return push_integer(1);                         // NEWTRUE
      case 0x89: return push_integer(0);                         // NEWFALSE
      case 'K': return push_integer(number(1));                  // BININT1
      case 'M': return push_integer(number(2));                  // BININT2
      case 'J': return push_integer(signed_number(4));           // BININT
      case 0x8A: return push_integer(signed_number(number(1)));  // LONG1
      case 'U':                                                  // SHORT_BINSTRING
      case 'C':                                                  // SHORT_BINBYTES
      case 0x8C: return push_string(number(1));                  // SHORT_BINUNICODE
      case 'T':                                                  // BINSTRING
      case 'B':                                                  // BINBYTES
      case 'X': return push_string(number(4));                   // BINUNICODE
      case 0x8D:                                                 // BINUNICODE8
      case 0x8E:                                                 // BINBYTES8
      case 0x96: return push_string(number(8));                  // BYTEARRAY8

      case '(': return marks_.push_back(stack_.size());                           // MARK
      case '}': return push({.kind = Kind::dict});                                // EMPTY_DICT
      case ']':                                                                   // EMPTY_LIST
      case ')': return push({.kind = Kind::list});                                // EMPTY_TUPLE
      case 0x85:                                                                  // TUPLE1
      case 0x86:                                                                  // TUPLE2
      case 0x87: return push({.kind = Kind::list, .items = pop(opcode - 0x84)});  // TUPLE3
      case 't': return push({.kind = Kind::list, .items = pop_marked()});         // TUPLE
      case 'a': return extend(Kind::list, pop(1));                                // APPEND
      case 'e': return extend(Kind::list, pop_marked());                          // APPENDS
      case 's': return extend(Kind::dict, pop(2));                                // SETITEM
      case 'u': return extend(Kind::dict, pop_marked());                          // SETITEMS

      case 'q': return remember(number(1));           // BINPUT
      case 'r': return remember(number(4));           // LONG_BINPUT
      case 0x94: return remember(std::ssize(memo_));  // MEMOIZE
      case 'h': return recall(number(1));             // BINGET
      case 'j': return recall(number(4));             // LONG_BINGET

      case 'c': return push_function_from_lines();   // GLOBAL
      case 0x93: return push_function_from_stack();  // STACK_GLOBAL
      case 'R': return push_call(pop(2));            // REDUCE
      case 'b': return extend(Kind::call, pop(1));   // BUILD

      default: refuse(fmt::format("has the opcode 0x{:02x}, which plain data does not need", opcode));
    }
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    file_.refuse(fmt::format("at byte {}, the pickle {}", opcode_at_, cause));
  }

  Range skip(Index count) {
    if (count < 0 || count > file_.size() - at_) refuse("is cut short");
    at_ += count;
    return {at_ - count, at_};
  }

  unsigned char byte() {
    const Index at = skip(1).begin;
    if (at >= window_at_ + std::ssize(window_)) {
      window_at_ = at;
      window_ = file_.text({at, at + kWindowBytes});
    }
    return window_[at - window_at_];
  }

  Index number(Index bytes) {
    if (bytes > 8) refuse("has a number of more than 64 bits");
    std::uint64_t value = 0;
    for (Index i = 0; i < bytes; ++i) value |= std::uint64_t{byte()} << (8 * i);
    return static_cast<Index>(value);
  }

  Index signed_number(Index bytes) {
    const Index value = number(bytes);
    return bytes == 0 ? 0 : value << (64 - 8 * bytes) >> (64 - 8 * bytes);
  }

  std::string line() {
    std::string text;
    for (unsigned char letter = 0; (letter = byte()) != '\n' && std::ssize(text) < kLongestName;)
      text += static_cast<char>(letter);
    return text;
  }

  void check_protocol(Index protocol) const {
    if (protocol < 2 || protocol > 5) refuse(fmt::format("is of protocol {}; only 2 to 5 can be read", protocol));
  }

  void push(PickledValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_integer(Index value) { push({.kind = Kind::integer, .integer = value}); }
  void push_string(Index length) { push({.kind = Kind::string, .bytes = skip(length)}); }

  void need(std::size_t count) const {
    if (stack_.size() < (marks_.empty() ? 0 : marks_.back()) + count) refuse("is damaged: a value is missing");
  }

  std::vector<const PickledValue*> pop(std::size_t count) {
    need(count);
    std::vector<const PickledValue*> popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }
  const PickledValue* pop() { return pop(1).front(); }

  std::vector<const PickledValue*> pop_marked() {
    if (marks_.empty()) refuse("is damaged: a mark is missing");
    auto popped = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return popped;
  }

  void extend(Kind kind, const std::vector<const PickledValue*>& more) {
    need(1);
    PickledValue& whole = *stack_.back();
    if (whole.kind != kind || (kind == Kind::dict && more.size() % 2 != 0))
      refuse("is damaged: it adds to a value that cannot take it");
    whole.items.insert(whole.items.end(), more.begin(), more.end());
  }

  void remember(Index slot) {
    need(1);
    memo_[slot] = stack_.back();
  }

  void recall(Index slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) refuse("is damaged: it refers to a value that it never stored");
    stack_.push_back(found->second);
  }

  void push_function_from_lines() {
    const std::string module = line();
    push_function(module + "." + line());
  }

  void push_function_from_stack() {
    const auto parts = pop(2);
    push_function(start_of(*parts[0], file_) + "." + start_of(*parts[1], file_));
  }

  void push_function(const std::string& name) {
    using enum PickledFunction;
    static const std::map<std::string, PickledFunction> known{{"numpy.core.multiarray._reconstruct", reconstruct},
                                                              {"numpy._core.multiarray._reconstruct", reconstruct},
                                                              {"numpy.core.numeric._frombuffer", from_buffer},
                                                              {"numpy._core.numeric._frombuffer", from_buffer},
                                                              {"numpy.core.multiarray.scalar", scalar},
                                                              {"numpy._core.multiarray.scalar", scalar},
                                                              {"numpy.ndarray", ndarray},
                                                              {"numpy.dtype", dtype}};
    if (name == "_codecs.encode")
      refuse("holds bytes as text, as Python 3 writes protocol 2; save it with protocol 3 or later");
    const auto found = known.find(name);
    if (found == known.end())
      refuse(fmt::format("asks for {}, but only plain data and NumPy arrays are read", printable(name)));
    push({.kind = Kind::function, .function = found->second});
  }

  void push_call(const std::vector<const PickledValue*>& parts) {
    if (parts[0]->kind != Kind::function || parts[1]->kind != Kind::list) refuse("is damaged: a call is malformed");
    push({.kind = Kind::call, .function = parts[0]->function, .items = {parts[1]}});
  }

  const Extent& file_;
  std::deque<PickledValue>& values_;
  Index at_ = 0;
  Index opcode_at_ = 0;
  std::string window_;
  Index window_at_ = 0;
  std::vector<PickledValue*> stack_;
  std::vector<std::size_t> marks_;
  std::map<Index, PickledValue*> memo_;
};

}  // namespace

Pickle::Pickle(Extent file) : file_(std::move(file)), root_(Machine(file_, values_).run()) {
  if (root_->kind != Kind::dict) file_.refuse("the pickle does not hold a dict");
}

const PickledValue& Pickle::at(const std::string& key) const {
  const PickledValue* found = nullptr;
  for (std::size_t i = 0; i < root_->items.size(); i += 2) {
    if (root_->items[i]->bytes.size() != std::ssize(key) || text(*root_->items[i]) != key) continue;
    if (found != nullptr) file_.refuse(fmt::format("the pickle has '{}' twice", key));
    found = root_->items[i + 1];
  }
  if (found == nullptr) file_.refuse(fmt::format("the pickle has no '{}'", key));
  return *found;
}

std::string Pickle::text(const PickledValue& value) const { return start_of(value, file_); }

}  // namespace vit
