#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lib/base/checksum.hpp"
#include "lib/comm/world.hpp"
#include "lib/data/images/image.hpp"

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
  virtual void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const = 0;  // [channel, y, x]

  // True if `read` has to decode or resize. It is then slow, and may be the first to find that a file is broken.
  virtual bool decodes() const { return false; }
  virtual void check(Index /*index*/) const {}  // finds most such files, at a fraction of the cost

  // Words that tell these images from others. Checkpoints depend on them, so docs/checkpoints.md defines them.
  virtual std::vector<std::uint64_t> fingerprint() const { return {}; }

  // A file that this rank has found to be written to since the data set was opened.
  virtual std::optional<std::string> changed_file() const { return std::nullopt; }

  // A message for each broken file that `read` has put another image in place of.
  virtual std::vector<std::string> replaced_files() const { return {}; }
};

struct ImageSplits {
  std::shared_ptr<const Dataset> train;
  std::shared_ptr<const Dataset> test;
  Index classes = 0;
  std::vector<std::string> label_names;  // empty when the classes have none
  std::vector<std::string> warnings;
  std::string sources;             // of a folder's two sets, in words for the log
  bool matched_by_number = false;  // because the trained model does not know the classes' names
};

// The config's images, at the model's size, for a model that is about to learn their classes. It sets
// `Config::label_names`, and `model.num_labels` unless the user has given that. If the config already has the names of
// all classes, they keep its order. All ranks call this, and throw together.
ImageSplits open_images(Config& config, const World& world);

// The same for a trained model. The training set is empty, and a folder of images need not have one.
ImageSplits open_test_images(Config& config, const World& world);

enum class Cover : std::uint8_t { labels, labels_and_images };
Checksum checksum_of(const ImageSplits& data, Cover cover);

inline Index image_bytes(const Config& config) { return 3 * config.model.image_size * config.model.image_size; }

// A name for each of the model's labels. One that has none is LABEL_n, as in transformers.
std::vector<std::string> all_label_names(const Config& config);
std::string unnamed_label(std::size_t label);

std::optional<int> label_number(const std::string& name);  // if the name is nothing but digits

// Noisy striped images, whose stripes and colour give the class away.
ImageSplits generate_images(Index image_size, Index classes, Index train_size);

}  // namespace vit
