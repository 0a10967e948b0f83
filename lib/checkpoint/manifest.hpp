// A checkpoint's table of contents. docs/checkpoints.md defines the format, and every version of it must stay readable.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/range.hpp"
#include "lib/base/checksum.hpp"
#include "lib/base/error.hpp"

namespace vit {

inline constexpr Index kFormatVersion = 3;
inline constexpr const char* kManifestFile = "manifest.json";

// All of a run's state that is not a tensor. A step's batch and random draws follow from its number.
struct Progress {
  Index step = 0;
  float loss_scale = 1;
  Index calm_steps = 0;  // since the last overflow
};

struct Manifest {
  // A rectangle of a parameter. Its slots follow one another in a part, each in row-major order.
  struct Piece {
    Range rows;
    Range cols;
    Index part;
    Index offset;  // in values

    Index size() const { return rows.size() * cols.size(); }
  };

  struct Entry {
    Index rows;
    Index cols;
    std::vector<Piece> pieces;       // which tile it
    std::vector<std::string> slots;  // those of the manifest's that this parameter has
    bool by_column = false;          // the pieces are in column-major order
  };

  // The file that one rank wrote.
  struct Part {
    Index values = 0;
    Checksum checksum = 0;  // of its table
  };

  Progress progress;
  Checksum config = 0;
  std::map<std::string, Checksum> files;  // of the run's record and the model's text files, by name
  std::vector<std::string> slots;
  std::vector<Part> parts;
  std::map<std::string, Entry> parameters;
};

// Unlike damage, this is no reason to go back to an older checkpoint.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

std::string format_manifest(const Manifest& manifest);

// Throws InputError, naming `path`, unless the text is whole and each piece lies within its parameter and its part.
Manifest parse_manifest(const std::string& text, const std::string& path);

// Opens a JSON object with the checksum of `rest`, which holds the other members and the closing brace.
std::string seal_manifest(std::string_view rest);

}  // namespace vit
