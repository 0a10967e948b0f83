#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lib/comm/world.hpp"
#include "lib/config/config.hpp"
#include "lib/io/checksum.hpp"

namespace vit {

// Labelled images, read one at a time from any thread.
class Dataset {
 public:
  Dataset() = default;
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  virtual ~Dataset() = default;

  virtual Index size() const = 0;
  virtual int label(Index index) const = 0;
  virtual void read(Index index, std::uint8_t* pixels) const = 0;  // [channel, y, x]

  // True if `read` has to decode or resize. It is then slow, and may be the first to find that a file is broken.
  virtual bool decodes() const { return false; }
  virtual void check(Index /*index*/) const {}  // finds most such files, at a fraction of the cost

  // Words that tell these images from others. Checkpoints depend on them, so docs/checkpoints.md defines them.
  virtual std::vector<std::uint64_t> fingerprint() const { return {}; }

  // A file that this rank has found to be written to since the data set was opened.
  virtual std::optional<std::string> changed_file() const { return std::nullopt; }
};

struct Data {
  std::shared_ptr<const Dataset> train;
  std::shared_ptr<const Dataset> test;
  Index classes = 0;
  std::vector<std::string> label_names;  // empty when the classes have none
  std::vector<std::string> warnings;
};

// The config's data, at the model's size. Checks that it suits the model and the batch size. If `Config::label_names`
// has the names of all its classes, they are numbered as they are there. All ranks call this, and throw together.
Data open_data(const Config& config, const World& world);

// The same, for a model that is about to learn these classes: it first sets `Config::label_names`, and
// `model.num_labels` unless the user has given that.
Data adopt_data(Config& config, const World& world);

// The same as `open_data`, but the training set is empty, and a folder of images need not have one.
Data open_test_data(const Config& config, const World& world);

Checksum checksum_of(const Data& data);

inline constexpr Index kGeneratedImages = 2000;  // to train on, unless a batch is larger

// Noisy striped images, whose stripes and colour give the class away.
Data generate_data(Index image_size, Index classes, Index train_size);

}  // namespace vit
