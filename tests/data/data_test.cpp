#include <atomic>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "kernels/formulas.hpp"
#include "lib/data/images/augment.hpp"
#include "lib/data/images/batches.hpp"
#include "lib/data/images/effects.hpp"
#include "lib/data/images/image.hpp"
#include "lib/data/loader.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

struct Sample : Target {
  Crop crop;
};

std::vector<Sample> samples_of(const Batch& batch) {
  std::vector<Sample> samples;
  for (auto record = batch.records.begin(); const Target& target : batch.targets) {
    samples.push_back({target, {record[0], record[1], record[2], record[3]}});
    record += 4;
  }
  return samples;
}

std::string record(int label) { return static_cast<char>(label) + std::string(3072, static_cast<char>(100 + label)); }

// Each file has one record, and its label is the file's number.
void write_cifar(const TempFolder& folder) {
  for (int i = 1; i <= 5; ++i) folder.write("data_batch_" + std::to_string(i) + ".bin", record(i));
  folder.write("test_batch.bin", record(9) + record(0));
}

Loader loader_of(const Dataset& dataset, const Config& config, Phase phase, Index parts = 1, Index part = 0) {
  return {image_batches(dataset, config, phase), phase, [=](Index size) {
            return BatchNeeds{Range{0, size}.share(parts, part), {Range{0, size}.share(parts, part)}};
          }};
}

ImageSplits open_folder(const TempFolder& folder, const std::string& words) {
  return open_images(config_of(words + " data.path=" + folder.path()), {}, world());
}

TEST_CASE("five files of one record are five samples", "[data]") {
  const TempFolder folder;
  write_cifar(folder);
  folder.write("data_batch_3.bin", "");
  folder.write("data_batch_4.bin", record(3) + record(4));
  const ImageSplits data = open_folder(folder, "train.batch_size=1");
  REQUIRE(data.train->size() == 5);
  CHECK(data.test->size() == 2);
  std::vector<std::uint8_t> pixels(3072);
  for (int i = 0; i < 5; ++i) {
    data.train->read(i, {}, pixels.data());
    CHECK(data.train->label(i) == i + 1);
    CHECK(pixels == std::vector<std::uint8_t>(3072, 101 + i));
  }
}

TEST_CASE("a faulty file is named", "[data]") {
  const TempFolder folder;
  const auto error = [&](const std::string& words = "train.batch_size=1") {
    return input_error([&] { open_folder(folder, words); });
  };
  write_cifar(folder);
  CHECK(error() == "(no error)");
  CHECK(has(error(""), "only 5 training images"));
  CHECK(has(error("train.batch_size=4 data.max_train_images=3"), "data.max_train_images is 3"));
  CHECK(has(error("model.num_labels=3"), "model.num_labels is 3"));
  folder.write("test_batch.bin", record(1) + record(10));
  CHECK(has(error(), "test_batch.bin: record 2, at byte 3073, has label 10"));
  std::filesystem::remove(folder.path() + "/data_batch_5.bin");
  CHECK(has(error(), "data_batch_5.bin: cannot open"));
  folder.write("data_batch_2.bin", record(1).substr(1));
  CHECK(has(error(), "data_batch_2.bin: its 3072 bytes"));
}

TEST_CASE("an epoch has each image once, in an order of its own", "[data]") {
  const ImageSplits data = generate_images(32, 1000, 103);  // so that a label is an index
  const auto labels = [&](const std::string& words, Index epoch, Phase phase = Phase::training) {
    const Config config = config_of("train.batch_size=10 " + words);
    Loader loader = loader_of(*data.train, config, phase);
    std::vector<int> seen;
    for (Index i = 0; i < loader.batches_per_epoch(); ++i) {
      for (const Sample& sample : samples_of(loader.get(epoch * loader.batches_per_epoch() + i)))
        seen.push_back(sample.label);
    }
    return seen;
  };
  const std::vector<int> in_order = labels("", 0, Phase::evaluation);
  const std::vector<int> shuffled = labels("data.drop_last=false", 0);
  CHECK(in_order.size() == 103);
  CHECK(std::is_sorted(in_order.begin(), in_order.end()));
  CHECK(labels("data.drop_last=false data.shuffle=false", 1) == in_order);
  CHECK(std::is_permutation(shuffled.begin(), shuffled.end(), in_order.begin(), in_order.end()));
  CHECK(shuffled != in_order);
  CHECK(labels("", 0).size() == 100);
  CHECK(labels("", 1) != labels("", 0));
  CHECK(labels("seed=1", 0) != labels("", 0));
}

TEST_CASE("crops and flips cover their range, and a share of a batch is that part of the whole", "[data]") {
  const ImageSplits data = generate_images(32, 10, 400);
  const Config config = config_of("train.batch_size=200");
  const Batch whole = loader_of(*data.train, config, Phase::training).get(1);
  const Batch half = loader_of(*data.train, config, Phase::training, 2, 1).get(1);
  CHECK(std::equal(half.inputs.rbegin(), half.inputs.rend(), whole.inputs.rbegin()));
  std::set<int> shifts;
  std::set<int> flips;
  for (std::size_t i = 0; i < 100; ++i) {
    CHECK(samples_of(half)[i].crop.shift_y == samples_of(whole)[100 + i].crop.shift_y);
    shifts.insert(samples_of(half)[i].crop.shift_x);
    flips.insert(samples_of(half)[i].crop.flip);
  }
  CHECK(shifts == std::set{-4, -3, -2, -1, 0, 1, 2, 3, 4});
  CHECK(flips == std::set{0, 1});
  shifts.clear();
  const Config narrow = config_of("train.batch_size=200 data.crop_padding=1");
  const Batch shifted = loader_of(*data.train, narrow, Phase::training).get(1);
  for (const Sample& sample : samples_of(shifted)) shifts.insert({sample.crop.shift_x, sample.crop.shift_y});
  CHECK(shifts == std::set{-1, 0, 1});
  const Batch scored = loader_of(*data.train, config, Phase::evaluation).get(0);
  for (const Sample& sample : samples_of(scored))
    CHECK((sample.crop.shift_x == 0 && sample.crop.shift_y == 0 && sample.crop.flip == 0));
}

TEST_CASE("decoding, resizing and RandAugment's operations give Pillow's bytes", "[data]") {
  const std::string folder = VIT_SOURCE_DIR "/tests/data/images/";
  std::ifstream table(folder + "pillow.txt");
  std::string name;
  std::string filter;
  std::string mode;
  Index size = 0;
  double resized = 0;
  int effect = 0;
  double level = 0;
  int rows = 0;
  for (std::uint32_t wanted = 0; table >> name >> size >> resized >> mode >> filter >> effect >> level >> wanted;
       ++rows) {
    CAPTURE(name, size, effect, level);
    std::vector<std::uint8_t> pixels(3 * size * size);
    check_image(Extent::open(folder + name), Check::thorough);
    load_image(Extent::open(folder + name),
               {size, filter == "bicubic" ? Resample::bicubic : Resample::bilinear, static_cast<double>(size) / resized,
                mode == "center" ? CropMode::center : CropMode::squash},
               {}, pixels.data());
    if (effect >= 0) apply_effect(static_cast<Effect>(effect), level, size, pixels.data());
    std::uint32_t digest = 0;
    for (const std::uint8_t byte : pixels) digest = digest * 16777619 + byte;
    CHECK(digest == wanted);
  }
  CHECK(rows == Index{5} * 50 + 2 * kEffects);
}

// Every byte of an image is its index, and so is its label.
class Flat final : public Dataset {
 public:
  Index size() const override { return 250; }
  int label(Index index) const override { return static_cast<int>(index); }
  void read(Index index, const ChooseBox& /*choose*/, std::uint8_t* pixels) const override {
    std::fill_n(pixels, 3072, index);
    ++reads;
  }

  mutable std::atomic<int> reads = 0;
};

// Of the pixels that differ from the sample's own flat image, the box around them and their number.
std::pair<Box, Index> changed(const Batch& batch, const Sample& sample) {
  Box box{{32, 0}, {32, 0}};
  Index count = 0;
  for (Index i = 0; i < 3072; ++i) {
    if (std::cmp_equal(batch.inputs[Index{sample.crop.image} * 3072 + i], sample.label)) continue;
    const auto widen = [](Range range, Index at) {
      return Range{std::min(range.begin, at), std::max(range.end, at + 1)};
    };
    box = {widen(box.y, i / 32 % 32), widen(box.x, i % 32)};
    ++count;
  }
  return {box, count};
}

TEST_CASE("a mixed image has as much of its partner as its target has", "[data]") {
  const Flat flat;
  const Config config = config_of("train.batch_size=249 data.augment=[mixup,cutmix]");
  const Batch batch = loader_of(flat, config, Phase::training).get(0);
  int boxes = 0;
  for (int position = 0; position < 249; ++position) {
    const Sample sample = samples_of(batch)[position];
    if (sample.other_share > 0) CHECK(sample.other_label == samples_of(batch)[248 - position].label);
    const std::uint8_t* pixels = &batch.inputs[Index{sample.crop.image} * 3072];
    const auto [box, count] = changed(batch, sample);
    if (count == 0 || count == 3072) {
      CHECK(std::abs(pixels[0] - std::lerp(sample.label, sample.other_label, sample.other_share)) < 0.51);
      continue;
    }
    ++boxes;
    CHECK(count == 3 * box.y.size() * box.x.size());
    CHECK(count == std::count(pixels, pixels + 3072, sample.other_label));
    CHECK(static_cast<float>(count) == sample.other_share * 3072);
  }
  CHECK(samples_of(batch)[124].other_share == 0);
  CHECK(std::abs(boxes - 124) < 30);
}

TEST_CASE("mixup's share has the moments of its Beta distribution", "[data]") {
  for (const double alpha : {1e-4, 0.2, 0.8, 5.0}) {
    Config config;
    config.data.mixup_alpha = alpha;
    const Augmenter augmenter(config, {Augment::mixup});
    constexpr int kDraws = 40000;
    std::array<double, 5> moments{};  // of 2 share - 1
    for (Index position = 0; position < kDraws; ++position) {
      const double centred = 2.0 * augmenter.choose_mix(1, position, kDraws).share - 1;
      for (int power = 0; power < 5; ++power) moments[power] += std::pow(centred, power) / kDraws;
    }
    CHECK(std::abs(moments[1]) < 0.02);
    CHECK(std::abs(moments[2] * (2 * alpha + 1) - 1) < 0.03);
    CHECK(std::abs(moments[4] * (2 * alpha + 1) * (2 * alpha + 3) / 3 - 1) < 0.05);
  }
}

TEST_CASE("erasing fills one box with noise, as often as it is told to", "[data]") {
  const Flat flat;
  const Config config = config_of("train.batch_size=250 data.augment=[erase] data.erase_prob=0.6");
  const Batch batch = loader_of(flat, config, Phase::training).get(0);
  int erased = 0;
  for (const Sample& sample : samples_of(batch)) {
    const auto [box, count] = changed(batch, sample);
    if (count == 0) continue;
    ++erased;
    const Index area = box.y.size() * box.x.size();
    CHECK((area >= 15 && area <= 365 && 10 * count > 27 * area));  // 2% to a third, with the sides rounded
    const auto image = batch.inputs.begin() + Index{sample.crop.image} * 3072;
    CHECK(std::set(image, image + 3072).size() > 30);
  }
  CHECK(std::abs(erased - 150) < 25);
}

TEST_CASE("RandAugment leaves an image alone when it skips both operations", "[data]") {
  const ImageSplits data = generate_images(32, 10, 400);
  const Config config = config_of("train.batch_size=400 data.augment=[rand_augment]");
  const Config plain = config_of("train.batch_size=400 data.augment=[]");
  const Batch got = loader_of(*data.train, config, Phase::training).get(0);
  const Batch stored = loader_of(*data.train, plain, Phase::training).get(0);
  int same = 0;
  for (Index i = 0; i < 400; ++i)
    same += std::equal(&got.inputs[i * 3072], &got.inputs[i * 3072] + 3072, &stored.inputs[i * 3072]) ? 1 : 0;
  CHECK(std::abs(same - 100) < 30);
  CHECK(loader_of(*data.train, config, Phase::evaluation).get(0).inputs ==
        loader_of(*data.train, plain, Phase::evaluation).get(0).inputs);
}

TEST_CASE("the host crops and flips as the backend does", "[data]") {
  const ImageSplits data = generate_images(40, 10, 20);
  const std::string words = "model.image_size=40 train.batch_size=20 ";
  const Config plain = config_of(words);
  const Config config = config_of(words + "data.augment=[crop,flip,erase] data.erase_prob=0");
  Batch stored = loader_of(*data.train, plain, Phase::training).get(3);
  const Batch got = loader_of(*data.train, config, Phase::training).get(3);
  ExtractPatches op{.image_size = 40};
  op.images = {reinterpret_cast<std::byte*>(stored.inputs.data()), DType::u8, 20, 4800};
  std::vector<std::uint8_t> wanted;
  for (const Sample& sample : samples_of(stored)) {
    for (Index i = 0; i < 4800; ++i) wanted.push_back(image_byte(op, sample.crop, i / 1600, i / 40 % 40, i % 40));
  }
  CHECK((got.inputs == wanted));
  for (const Sample& sample : samples_of(got))
    CHECK((sample.crop.shift_x == 0 && sample.crop.shift_y == 0 && sample.crop.flip == 0));
}

TEST_CASE("a random resized crop lies in the image, and covers its range of areas and shapes", "[data]") {
  const Config config = config_of("data.augment=[random_resized_crop] data.crop_scale=[0.1,0.5]");
  const Augmenter augmenter(config, config.data.augment);
  std::set<double> areas;
  std::set<double> aspects;
  for (Index position = 0; position < 2000; ++position) {
    const auto [y, x] = augmenter.resized_crop(1, position)(900, 600);
    CHECK((Range{0, 600}.overlap(y) == y && Range{0, 900}.overlap(x) == x));
    areas.insert(static_cast<double>(y.size() * x.size()) / (900 * 600));
    aspects.insert(static_cast<double>(x.size()) / static_cast<double>(y.size()));
  }
  CHECK((std::abs(*areas.begin() - 0.1) < 0.005 && std::abs(*areas.rbegin() - 0.5) < 0.005));
  CHECK((std::abs(*aspects.begin() - 0.75) < 0.01 && std::abs(*aspects.rbegin() - 4.0 / 3) < 0.01));
  const Box strip = augmenter.resized_crop(1, 0)(1000, 3);  // into which no draw fits
  CHECK((strip.y == Range{0, 3} && strip.x == Range{498, 502}));
}

TEST_CASE("a JPEG that is decoded at a smaller scale gives nearly the same pixels", "[data]") {
  const Extent file = Extent::open(VIT_SOURCE_DIR "/tests/data/images/formats/large_turned.jpg");
  const ChooseBox corner = [](Index width, Index height) { return Box{{height / 3, height}, {0, width / 2}}; };
  for (const ChooseBox& choose : {ChooseBox{}, corner}) {
    std::array<std::array<std::uint8_t, Index{3} * 24 * 24>, 2> pixels{};
    for (const bool draft : {false, true})
      load_image(file, {24, Resample::bicubic, 0.8, CropMode::center, draft}, choose, pixels.at(draft ? 1 : 0).data());
    CHECK(pixels[0] != pixels[1]);
    const int distance = std::transform_reduce(pixels[0].begin(), pixels[0].end(), pixels[1].begin(), 0, std::plus<>(),
                                               [](int a, int b) { return std::abs(a - b); });
    CHECK(distance < 3 * std::ssize(pixels[0]));
  }
}

TEST_CASE("class weights have a mean of 1 over the whole batch, whichever part a rank has", "[data]") {
  const ImageSplits data = generate_images(32, 2, 6);  // whose labels alternate
  const Config config = config_of("train.batch_size=6 data.shuffle=false train.class_weights=[1,3]");
  const Batch batch = loader_of(*data.train, config, Phase::training, 2, 1).get(0);
  for (const Sample& sample : samples_of(batch)) CHECK(sample.weight == (sample.label == 0 ? 0.5 : 1.5));
  CHECK(loader_of(*data.train, config, Phase::evaluation).get(0).targets[1].weight == 1);

  const ImageSplits uneven = generate_images(32, 2, 3);
  const Config balanced = config_of("train.batch_size=3 model.num_labels=2 train.class_weights=balanced");
  const Batch all = loader_of(*uneven.train, balanced, Phase::training).get(0);
  for (const Sample& sample : samples_of(all)) CHECK(sample.weight == (sample.label == 0 ? 0.75 : 1.5));
}

TEST_CASE("a rank reads only its own images and their partners", "[data]") {
  for (const auto& [augment, parts, reads] : {std::tuple{"[erase]", 4, 10}, {"[mixup]", 4, 20}, {"[mixup]", 1, 40}}) {
    const Flat flat;
    const Config config = config_of(std::string("train.batch_size=40 data.augment=") + augment);
    loader_of(flat, config, Phase::training, parts, 0).get(0);
    CHECK(flat.reads == 2 * reads);  // the next batch too
  }
}

}  // namespace
}  // namespace vit::test
