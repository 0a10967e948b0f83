// CIFAR's files. An input's first byte says what the rest is tried as: a batch or the names of either edition, or an
// archive.
#include <archive.h>
#include <archive_entry.h>

#include <array>

#include "lib/data/images/cifar.hpp"

#include "lib/data/images/cifar_files.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {
namespace {

using namespace std::string_literals;

std::string image() { return std::string(cifar::kImageBytes, 'x'); }

// As Python 2 wrote the official files.
std::string old_pickle() {
  return "\x80\x02}q\x01(U\4dataq\2cnumpy.core.multiarray\n_reconstruct\nq\3cnumpy\nndarray\nK\0\x85U\1b\x87R"
         "(K\1K\1M\0\x0C\x86"
         "cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xFF\xFF\xFF\xFFJ\xFF\xFF\xFF\xFFK\0tb\x89T\0\x0C\0\0"s +
         image() + "tbU\6labels]r\0\1\0\0K\7aU\1nh\2u."s;
}

// Protocol 5, with a NumPy scalar or an array for the labels.
std::string new_pickle(bool scalar) {
  const std::string function = "\x8C\x13numpy._core.numeric\x8C\x0B_frombuffer\x93\x94";
  const std::string dtype = "\x8C\5numpy\x8C\5dtype\x93\x8C\2u1\x89\x88\x87R(K\3\x8C\1|tb\x94";
  return "\x80\5\x95\0\0\0\0\0\0\0\0}\x94(\x8C\4data"s + function + "(\x96\0\x0C\0\0\0\0\0\0"s + image() + dtype +
         "\x8A\1\1M\0\x0C\x86\x8C\1CtRC\6labels"s +
         (scalar ? "]cnumpy.core.multiarray\nscalar\nh\2C\1\7\x86Ra" : "h\1(C\1\7h\2K\1\x85\x8C\1CtR") + "u.";
}

// Four of the training batches are empty, to keep it small.
std::string archive_of(int format, int filter) {
  std::string bytes(1 << 15, '\0');
  std::size_t size = 0;
  archive* writer = archive_write_new();
  archive_write_set_format(writer, format);
  archive_write_add_filter(writer, filter);
  archive_write_set_bytes_in_last_block(writer, 1);
  if (filter == ARCHIVE_FILTER_GZIP) archive_write_set_options(writer, "gzip:!timestamp");
  archive_write_open_memory(writer, bytes.data(), bytes.size(), &size);
  for (int i = 0; i <= 5; ++i) {
    const std::string name = i == 0 ? "a/test_batch.bin" : "a/data_batch_" + std::to_string(i) + ".bin";
    const std::string content = i <= 1 ? '\7' + image() : "";
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, name.c_str());
    archive_entry_set_filetype(entry, AE_IFREG);
    archive_entry_set_size(entry, std::ssize(content));
    archive_write_header(writer, entry);
    archive_write_data(writer, content.data(), content.size());
    archive_entry_free(entry);
  }
  archive_write_free(writer);
  return bytes.substr(0, size);
}

// What was accepted has labels in range, and images that can be read.
template <class Read>
void check_image(int label, Index classes, const Read& read) {
  std::array<std::uint8_t, cifar::kImageBytes> pixels{};
  require(label >= 0 && label < classes, "a label is in range");
  require(test::input_error([&] { read(pixels.data()); }) == "(no error)", "an image can be read");
}

void check(const cifar::BatchFile& batch, Index classes = 10) {
  for (Index i = 0; i < std::ssize(batch.labels); ++i)
    check_image(batch.labels[i], classes, [&](std::uint8_t* pixels) { batch.read(i, pixels); });
}

void check(const std::string& archive) {
  const std::optional<ImageSplits> data = open_cifar(archive, {cifar::kImageSize}, World::alone());
  if (!data) throw InputError(archive + ": it holds other files");
  for (const Dataset* dataset : {data->train.get(), data->test.get()}) {
    for (Index i = 0; i < dataset->size(); ++i)
      check_image(dataset->label(i), data->classes, [&](std::uint8_t* pixels) { dataset->read(i, {}, pixels); });
  }
}

}  // namespace

std::vector<std::string> seeds() {
  return {"0\7" + image(),
          "5\x13\x63" + image(),
          "1" + old_pickle(),
          "1" + new_pickle(true),
          "1" + new_pickle(false),
          "2airplane\r\nbird\n\n",
          "3\x80\2}U\x0Blabel_names](U\3catX\3\0\0\0dogesU\1nG\0\0\0\0\0\0\0\0s."s,
          "4" + archive_of(ARCHIVE_FORMAT_TAR_USTAR, ARCHIVE_FILTER_GZIP),
          "4" + archive_of(ARCHIVE_FORMAT_TAR_USTAR, ARCHIVE_FILTER_NONE),
          "4" + archive_of(ARCHIVE_FORMAT_ZIP, ARCHIVE_FILTER_NONE)};
}

void try_input(const std::string& bytes) {
  static const test::TempFolder folder;
  if (bytes.empty()) throw InputError("there is no first byte");
  const std::string path = folder.write("input", bytes.substr(1));
  try {
    switch (bytes[0]) {
      case '0': return check(cifar::read_binary_batch(Extent::open(path), cifar::kCifar10));
      case '2': cifar::read_binary_names(Extent::open(path), cifar::kCifar10); return;
      case '3': cifar::read_python_names(Extent::open(path), cifar::kCifar10); return;
      case '4': return check(path);
      case '5': return check(cifar::read_binary_batch(Extent::open(path), cifar::kCifar100), 100);
      default: return check(cifar::read_python_batch(Extent::open(path), cifar::kCifar10));
    }
  } catch (const InputError& error) {
    require(std::string(error.what()).starts_with(path), "a refusal names the file: "s + error.what());
    throw;
  }
}

}  // namespace vit::fuzz
