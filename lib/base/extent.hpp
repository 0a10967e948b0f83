#pragma once

#include <memory>
#include <string>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"

namespace vit {

// A run of a file's bytes that stands for a file of its own: all of it, or one member of an unpacked archive.
struct Extent {
  std::shared_ptr<const File> file;
  Range bytes;
  std::string name;  // for messages

  static Extent open(const std::string& path) {
    const auto file = std::make_shared<const File>(File::open(path));
    return {file, {0, file->size()}, path};
  }

  Index size() const { return bytes.size(); }

  // Safe from several threads.
  void read(Index offset, void* into, Index count) const {
    if (offset < 0 || count < 0 || count > size() - offset) refuse("the file is cut short");
    file->read(bytes.begin + offset, into, count);
  }

  // As much of `part` as there is.
  std::string text(Range part) const {
    part = Range{0, size()}.overlap(part);
    std::string text(part.size(), ' ');
    read(part.begin, text.data(), part.size());
    return text;
  }

  [[noreturn]] void refuse(const std::string& cause) const { throw InputError(name + ": " + cause); }
};

}  // namespace vit
