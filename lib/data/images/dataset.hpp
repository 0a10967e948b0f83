#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/interface.hpp"
#include "lib/base/checksum.hpp"
#include "lib/comm/world.hpp"
#include "lib/data/images/image.hpp"
#include "lib/data/listing.hpp"

namespace vit {

// Labelled images, read one at a time from any thread.
class Dataset : public Interface {
 public:
  virtual Index size() const = 0;
  virtual int label(Index index) const = 0;
  virtual void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const = 0;  // [channel, y, x]

  // True if `read` has to decode or resize. It is then slow, and may be the first to find that a file is broken.
  virtual bool decodes() const { return false; }
  virtual void check(Index /*index*/) const {}  // finds most such files, at a fraction of the cost

  // Words that tell these images from others, unless each has a file.
  virtual std::vector<std::uint64_t> fingerprint() const { return {}; }
  virtual std::vector<std::string> paths() const {
    return {};
  }  // if each has; a selection gives those of the whole set

  // A message for each broken file that `read` has put another image in place of.
  virtual std::vector<std::string> replaced_files() const { return {}; }
};

// The images that a job scores. A training split is scored only as the whole of data that has no other.
struct Scoring {
  DataSplit split = DataSplit::test;
  bool held_out = false;  // whether it is to be cut from the training split
};

// For data with these splits. Throws InputError if it lacks the one that `data.eval_split` asks for.
Scoring choose_scoring(const Config& config, const DataRequest& request, bool has_val, bool has_test);

struct ImageSplits {
  std::shared_ptr<const Dataset> train;
  std::shared_ptr<const Dataset> test;
  Index classes = 0;
  std::vector<std::string> label_names;  // empty when the classes have none
  std::vector<std::string> warnings;
  std::string sources;  // of a folder's two sets, in words for the log
  std::shared_ptr<const FileSet> files;
  std::vector<std::string> skipped;
  Scoring scoring;
  std::optional<Checksum> checksum;  // of a folder's names, splits and labels
};

// The config's images, at the model's size. For training, the classes are the data's, in the model's order if it has
// the names of all. For evaluation they are the model's, and the training set is empty. All ranks call this, and throw
// together.
ImageSplits open_images(const Config& config, const DataRequest& request, const World& world);

Checksum checksum_of(const ImageSplits& data);

inline Index image_bytes(const Config& config) { return 3 * config.model.image_size * config.model.image_size; }

// A name for each of the model's labels. One that has none is LABEL_n, as in transformers.
std::vector<std::string> all_label_names(std::vector<std::string> names, const Config& config);
std::string unnamed_label(std::size_t label);

std::optional<int> label_number(const std::string& name);  // if the name is nothing but digits

// Noisy striped images, whose stripes and colour give the class away.
ImageSplits generate_images(Index image_size, Index classes, Index train_size);

}  // namespace vit
