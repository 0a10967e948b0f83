#include <cstdlib>

#include "kernels/random.hpp"
#include "lib/data/images/dataset.hpp"

namespace vit {
namespace {

constexpr Index kTestImages = 500;

// Whole-number arithmetic only, so that every machine gets the same bytes. The run's seed plays no part.
class Stripes final : public Dataset {
 public:
  Stripes(Index image_size, Index classes, Range images)
      : image_size_(image_size), classes_(classes), images_(images) {}

  Index size() const override { return images_.size(); }
  int label(Index index) const override { return static_cast<int>(index % classes_); }

  void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const override {
    draw(index, pixels);
    if (choose)
      resize_image(std::vector(pixels, pixels + 3 * image_size_ * image_size_).data(), image_size_, {image_size_},
                   choose, pixels);
  }

 private:
  // Stripes run along an axis, so that a crop or a flip keeps the class.
  void draw(Index index, std::uint8_t* pixels) const {
    const auto image = static_cast<std::uint32_t>(images_.begin + index);
    const RandomWords tint = kClassLook.draw(0, label(index));
    const Index period = 4 + 2 * (label(index) / 2 % 5);
    const Index phase = pick(kPhase.draw(image, 0)[0], period);
    for (Index y = 0; y < image_size_; ++y) {
      for (Index x = 0; x < image_size_; ++x) {
        const Index along = ((label(index) % 2 == 0 ? x : y) + phase) % period;
        const Index wave = 80 * std::abs(2 * along - period) / period;
        const RandomWords noise = kNoise.draw(image, y * image_size_ + x);
        for (Index channel = 0; channel < 3; ++channel) {
          pixels[(channel * image_size_ + y) * image_size_ + x] =
              static_cast<std::uint8_t>(wave + pick(tint[channel], 96) + pick(noise[channel], 80));
        }
      }
    }
  }

  static constexpr RandomStream kClassLook{0, Purpose::generated_image, 0};
  static constexpr RandomStream kPhase{0, Purpose::generated_image, 1};
  static constexpr RandomStream kNoise{0, Purpose::generated_image, 2};

  Index image_size_;
  Index classes_;
  Range images_;
};

}  // namespace

ImageSplits generate_images(Index image_size, Index classes, Index train_size) {
  ImageSplits data{.classes = classes};
  data.train = std::make_shared<Stripes>(image_size, classes, Range{kTestImages, kTestImages + train_size});
  data.test = std::make_shared<Stripes>(image_size, classes, Range{0, kTestImages});
  return data;
}

}  // namespace vit
