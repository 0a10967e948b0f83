#include "lib/data/images/cifar_files.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

#include "lib/base/text.hpp"
#include "lib/data/images/numpy.hpp"

namespace vit::cifar {
namespace {

constexpr Index kLargestNames = Index{1} << 20U;

[[noreturn]] void refuse_label(const Extent& file, const Variant& variant, const std::string& place, Index label) {
  file.refuse(fmt::format("{} has label {}; labels go from 0 to {}", place, label, variant.classes - 1));
}

}  // namespace

BatchFile read_binary_batch(const Extent& file, const Variant& variant) {
  // No format that this knows starts with a valid label, but for a web page after white space.
  const std::string start = file.text({0, 512});
  const Index record_bytes = variant.label_bytes + kImageBytes;
  if (const std::string kind = recognise(start);
      !kind.empty() && std::isspace(static_cast<unsigned char>(start[0])) == 0)
    file.refuse(fmt::format("this is not a batch of {}'s binary edition but {}", variant.name, kind));
  if (file.size() % record_bytes != 0) {
    file.refuse(
        fmt::format("its {} bytes are not a whole number of {}-byte records; it is cut short, or is not from "
                    "{}'s binary edition",
                    file.size(), record_bytes, variant.name));
  }
  BatchFile batch{.file = file, .first_image = variant.label_bytes, .stride = record_bytes};
  constexpr Index kRecordsAtOnce = 64;
  const Index records = file.size() / record_bytes;
  std::vector<std::uint8_t> block(std::min(kRecordsAtOnce, records) * record_bytes);
  for (Index record = 0; record < records; ++record) {
    const Index slot = record % kRecordsAtOnce;
    if (slot == 0)
      file.read(record * record_bytes, block.data(), std::min(kRecordsAtOnce, records - record) * record_bytes);
    const int label = block[slot * record_bytes + variant.label_bytes - 1];
    if (label >= variant.classes)
      refuse_label(file, variant, fmt::format("record {}, at byte {},", record + 1, record * record_bytes), label);
    batch.labels.push_back(static_cast<std::uint8_t>(label));
  }
  return batch;
}

BatchFile read_python_batch(const Extent& file, const Variant& variant) {
  const Pickle pickle(file);
  const PickledArray images = read_array(pickle, pickle.at("data"), "'data'");
  if (images.dtype != "u1" || images.shape.size() != 2 || images.shape[1] != kImageBytes) {
    file.refuse(fmt::format("'data' has shape {} and dtype {}, but {} has [images, {}] and u1", images.shape,
                            images.dtype, variant.name, kImageBytes));
  }
  BatchFile batch{.file = file, .first_image = images.bytes.begin, .stride = kImageBytes};
  for (const Index label :
       read_integers(pickle, pickle.at(variant.labels_key), images.shape[0], fmt::format("'{}'", variant.labels_key))) {
    if (label < 0 || label >= variant.classes)
      refuse_label(file, variant, fmt::format("image {}", batch.labels.size() + 1), label);
    batch.labels.push_back(static_cast<std::uint8_t>(label));
  }
  return batch;
}

std::vector<std::string> read_binary_names(const Extent& file, const Variant& /*variant*/) {
  if (file.size() > kLargestNames) file.refuse(fmt::format("the file is over the limit of {} bytes", kLargestNames));
  std::istringstream text(decode_text(file.text({0, kLargestNames}), file.name));
  std::vector<std::string> names;
  for (std::string name; std::getline(text >> std::ws, name);)
    names.push_back(name.erase(name.find_last_not_of(" \t") + 1));
  return names;
}

std::vector<std::string> read_python_names(const Extent& file, const Variant& variant) {
  if (file.size() > kLargestNames) file.refuse(fmt::format("the file is over the limit of {} bytes", kLargestNames));
  const Pickle pickle(file);
  std::vector<std::string> names;
  for (const PickledValue* name : pickle.at(variant.names_key).items) {
    if (name->kind != PickledValue::Kind::string) return {};
    names.push_back(pickle.text(*name));
  }
  return names;
}

}  // namespace vit::cifar
