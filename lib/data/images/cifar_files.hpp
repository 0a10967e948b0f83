// The files of CIFAR's two editions. Images stay where they are, so the ranks of a host share one copy of them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lib/base/extent.hpp"

namespace vit::cifar {

constexpr Index kImageSize = 32;
constexpr Index kImageBytes = 3 * kImageSize * kImageSize;

// How the files of the two data sets differ.
struct Variant {
  const char* name;
  int classes;
  Index label_bytes;  // before a binary record's pixels. The last is the label
  const char* labels_key;
  const char* names_key;
};

inline constexpr Variant kCifar10{"CIFAR-10", 10, 1, "labels", "label_names"};
inline constexpr Variant kCifar100{"CIFAR-100", 100, 2, "fine_labels", "fine_label_names"};

struct BatchFile {
  Extent file;
  Index first_image;  // where it starts in the file
  Index stride;
  std::vector<std::uint8_t> labels;
  FileStamp stamp = file.file->stamp();  // when the labels were read

  void read(Index index, std::uint8_t* pixels) const { file.read(first_image + index * stride, pixels, kImageBytes); }
};

// These check the file's size and every label.
BatchFile read_binary_batch(const Extent& file, const Variant& variant);
BatchFile read_python_batch(const Extent& file, const Variant& variant);

std::vector<std::string> read_binary_names(const Extent& file, const Variant& variant);
std::vector<std::string> read_python_names(const Extent& file, const Variant& variant);

}  // namespace vit::cifar
