// The safetensors format: the length of a JSON header in 8 bytes, the header, and then each tensor's bytes.
// Tensors are read and written in runs of elements, so that nobody has to hold a whole one.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/tensor.hpp"
#include "lib/base/file.hpp"

namespace vit {

using Shape = std::vector<Index>;

inline constexpr const char* kWeightsFile = "model.safetensors";

bool all_finite(std::span<const float> values);

class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::string& path);

  const std::string& path() const { return file_.path(); }
  std::vector<std::string> names() const;
  std::optional<Shape> shape(const std::string& name) const;  // nothing if the file lacks it

  // Throws InputError unless the file has this tensor, of this shape and in f32, f16 or bf16.
  void expect(const std::string& name, const Shape& shape) const;
  void read(const std::string& name, Index first, std::span<float> values) const;

 private:
  struct Entry {
    std::string dtype;
    Shape shape;
    Range bytes;
  };

  void refuse_overlaps() const;

  File file_;
  std::map<std::string, Entry> entries_;
};

// The tensors of a model folder: those of model.safetensors, or of the files that model.safetensors.index.json lists.
class SafetensorsFolder {
 public:
  explicit SafetensorsFolder(const std::string& folder);
  SafetensorsFolder(const std::string& folder, const char* file);  // with only that one

  const std::string& path() const { return path_; }  // of the one file, or of the index
  std::vector<std::string> paths() const;            // of the files with the tensors

  std::vector<std::string> names() const;
  std::optional<Shape> shape(const std::string& name) const;
  void expect(const std::string& name, const Shape& shape) const;
  void read(const std::string& name, Index first, std::span<float> values) const;  // refuses NaN and infinity

 private:
  void read_index(const std::string& folder);

  std::string path_;
  std::map<std::string, SafetensorsReader> files_;
  std::map<std::string, std::string> homes_;  // each tensor's file
};

class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::string& path, const std::map<std::string, Shape>& tensors,
                    DType dtype = DType::f32);  // or bf16

  void write(const std::string& name, Index first, std::span<const float> values);
  void sync() { file_.sync(); }

 private:
  File file_;
  DType dtype_;
  std::map<std::string, Index> starts_;
};

}  // namespace vit
