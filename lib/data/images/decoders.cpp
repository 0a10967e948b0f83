// Both libraries report an error through a callback that must not return. Ours throw: the C frames that this unwinds
// own nothing, and the destructors here free the rest.
#include "lib/data/images/decoders.hpp"

#include <fmt/format.h>
#include <png.h>

#include <array>
#include <cstdio>  // jpeglib.h needs it first
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using namespace std::string_view_literals;

constexpr Index kMostPixels = Index{1} << 27U;  // 384 MiB when decoded
constexpr Index kLongestSide = 65535;
constexpr int kMostScans = 500;  // each one of a progressive JPEG costs a pass over the image, and ten are usual

DecodedImage image_of(const Extent& file, Index width, Index height) {
  if (std::max(width, height) > kLongestSide || width * height > kMostPixels) {
    file.refuse(fmt::format("the image is {} x {} pixels, which is over the limit of {} in all or {} a side", width,
                            height, format_count(kMostPixels), format_count(kLongestSide)));
  }
  return {width, height};
}

class JpegDecoder {
 public:
  explicit JpegDecoder(const Extent& file) : file_(file) {
    info_.client_data = this;
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = fail;
    errors_.emit_message = warn;
    jpeg_create_decompress(&info_);
    info_.src = &source_;
    info_.progress = &progress_;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&info_); }

  DecodedImage decode(Decode depth) {
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    DecodedImage image = image_of(file_, info_.image_width, info_.image_height);
    if (depth == Decode::header) return image;
    image.orientation = orientation();

    const bool inks = info_.num_components == 4;
    info_.out_color_space = inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&info_);
    image.bytes.resize(3 * image.width * image.height);
    std::vector<std::uint8_t> cmyk(inks ? 4 * image.width : 0);
    for (Index y = 0; y < image.height; ++y) {
      std::uint8_t* rgb = &image.bytes[3 * image.width * y];
      JSAMPROW row = inks ? cmyk.data() : rgb;
      jpeg_read_scanlines(&info_, &row, 1);
      for (std::size_t x = 0; x < cmyk.size(); x += 4) {  // as Adobe stores them, with 255 for no ink
        for (std::size_t channel = 0; channel < 3; ++channel) *rgb++ = (cmyk[x + channel] * cmyk[x + 3] + 127) / 255;
      }
    }
    return image;
  }

 private:
  static JpegDecoder& self(void* client_data) { return *static_cast<JpegDecoder*>(client_data); }

  static void fail(j_common_ptr info) {
    std::array<char, JMSG_LENGTH_MAX> words{};
    info->err->format_message(info, words.data());
    self(info->client_data).file_.refuse(fmt::format("this JPEG cannot be decoded ({})", words.data()));
  }

  // After these the library would make pixels up. Its other warnings are harmless.
  static void warn(j_common_ptr info, int /*level*/) {
    const int code = info->err->msg_code;
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) fail(info);
  }

  static void count_scans(j_common_ptr info) {
    const JpegDecoder& decoder = self(info->client_data);
    if (decoder.info_.input_scan_number > kMostScans)
      decoder.file_.refuse(fmt::format("this JPEG is over the limit of {} scans", kMostScans));
  }

  static boolean refill(j_decompress_ptr info) {
    JpegDecoder& decoder = self(info->client_data);
    const Index count = std::clamp<Index>(decoder.file_.size() - decoder.offset_, 1, std::ssize(decoder.block_));
    decoder.file_.read(decoder.offset_, decoder.block_.data(), count);  // which refuses to go past the end
    decoder.offset_ += count;
    info->src->next_input_byte = decoder.block_.data();
    info->src->bytes_in_buffer = count;
    return TRUE;
  }

  static void skip(j_decompress_ptr info, long count) {
    const Index buffered = std::clamp<Index>(count, 0, static_cast<Index>(info->src->bytes_in_buffer));
    info->src->next_input_byte += buffered;
    info->src->bytes_in_buffer -= buffered;
    self(info->client_data).offset_ += std::max<Index>(count - buffered, 0);
  }

  int orientation() const {
    constexpr std::string_view kSign = "Exif\0\0"sv;
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view bytes(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (bytes.starts_with(kSign)) return exif_orientation(bytes.substr(kSign.size()));
    }
    return 1;
  }

  const Extent& file_;
  Index offset_ = 0;
  std::array<JOCTET, 16384> block_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{.progress_monitor = count_scans};
  jpeg_source_mgr source_{.init_source = [](j_decompress_ptr) {},
                          .fill_input_buffer = refill,
                          .skip_input_data = skip,
                          .resync_to_restart = jpeg_resync_to_restart,
                          .term_source = [](j_decompress_ptr) {}};
  jpeg_decompress_struct info_{};
};

class PngDecoder {
 public:
  explicit PngDecoder(const Extent& file) : file_(file) {
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, this, read);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ours have a clearer message
    // Of the optional chunks only EXIF's matters, and others may inflate to any size.
    const auto* exif = reinterpret_cast<png_const_bytep>("eXIf");
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, exif, 1);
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
    png_read_end(png_, info_);
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif) != 0)
      image.orientation = exif_orientation({reinterpret_cast<const char*>(exif), size});
    return image;
  }

 private:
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

DecodedImage decode_image(const Extent& file, Decode depth) {
  const std::string start = file.text({0, 512});
  if (start.starts_with("\xFF\xD8\xFF")) return JpegDecoder(file).decode(depth);
  if (start.starts_with("\x89PNG")) return PngDecoder(file).decode(depth);
  const std::string kind = start.empty() ? "an empty file" : recognise(start);
  file.refuse("this is not a JPEG or PNG image" + (kind.empty() ? "" : " but " + kind));
}

// The header has the byte order, and where a table starts. That has a count, and then entries of 12 bytes.
int exif_orientation(std::string_view exif) {
  constexpr Index kOrientationTag = 0x0112;
  constexpr Index kLongType = 4;  // the standard asks for a short
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](Index at, Index bytes) {
    Index value = 0;
    for (Index i = 0; i < bytes && at + bytes <= std::ssize(exif); ++i)
      value = value * 256 + static_cast<std::uint8_t>(exif[at + (big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const Index table = number(4, 4);
  for (Index i = 0; i < number(table, 2); ++i) {
    const Index entry = table + 2 + 12 * i;
    if (number(entry, 2) != kOrientationTag) continue;
    const Index value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

}  // namespace vit
