// PNG, through libpng.
// The library reports an error through a callback that must not return. Ours throws: the C frames that this unwinds own
// nothing, and the destructor here frees the rest.
#include <fmt/format.h>
#include <png.h>

#include <charconv>

#include "lib/base/text.hpp"
#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

class PngDecoder {
 public:
  explicit PngDecoder(const Extent& file) : file_(file) {
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, this, read);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ours have a clearer message
    // Of the optional chunks, only those matter that may hold the orientation. Each may inflate to 8 MB.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("eXIf\0tEXt\0zTXt\0iTXt"), 4);
    png_set_chunk_cache_max(png_, 100);
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  DecodedImage decode(Decode depth) {
    png_read_info(png_, info_);
    DecodedImage image = image_of(file_, png_get_image_width(png_, info_), png_get_image_height(png_, info_));
    if (depth == Decode::header) return image;

    png_set_expand(png_);  // a palette, and grey of under 8 bits
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    image.bytes.resize(3 * image.width * image.height);
    for (int pass = 0; pass < passes; ++pass) {
      for (Index y = 0; y < image.height; ++y) png_read_row(png_, &image.bytes[3 * image.width * y], nullptr);
    }
    try {
      png_read_end(png_, info_);
    } catch (const IoError&) {
      throw;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the pixels are whole, so Pillow reads it too
    }
    image.orientation = orientation_in(exif(), text("XML:com.adobe.xmp"));
    return image;
  }

 private:
  std::string_view text(std::string_view key) const {
    png_textp texts = nullptr;
    const int count = png_get_text(png_, info_, &texts, nullptr);
    for (int i = 0; i < count; ++i) {
      if (texts[i].key == key) return texts[i].text;
    }
    return {};
  }

  // ImageMagick writes it as text: three lines of header, and then lines of hexadecimal digits.
  std::string exif() const {
    png_uint_32 size = 0;
    png_bytep chunk = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &chunk) != 0) return {reinterpret_cast<const char*>(chunk), size};
    std::string digits(text("Raw profile type exif"));
    for (int line = 0; line < 3; ++line) digits.erase(0, digits.find('\n') + 1);
    std::erase(digits, '\n');
    std::string bytes;
    for (std::size_t at = 0; at + 1 < digits.size(); at += 2) {
      std::uint8_t byte = 0;
      std::from_chars(&digits[at], &digits[at + 2], byte, 16);
      bytes += static_cast<char>(byte);
    }
    return bytes;
  }

  static void fail(png_structp png, const char* words) {
    const auto& decoder = *static_cast<PngDecoder*>(png_get_error_ptr(png));
    decoder.file_.refuse(fmt::format("this PNG cannot be decoded ({})", printable(words)));
  }

  static void read(png_structp png, png_bytep bytes, std::size_t count) {
    auto& decoder = *static_cast<PngDecoder*>(png_get_io_ptr(png));
    decoder.file_.read(decoder.offset_, bytes, static_cast<Index>(count));
    decoder.offset_ += static_cast<Index>(count);
  }

  const Extent& file_;
  Index offset_ = 0;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, const char*) {});
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

DecodedImage decode_png(const Extent& file, Decode depth) { return PngDecoder(file).decode(depth); }

}  // namespace vit
