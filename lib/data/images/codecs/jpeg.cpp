// JPEG, through libjpeg-turbo.
// The library reports an error through a callback that must not return. Ours throws: the C frames that this unwinds own
// nothing, and the destructor here frees the rest.
#include <fmt/format.h>

#include <array>
#include <cstdio>  // jpeglib.h needs it first
// clang-format off
#include <jpeglib.h>
// clang-format on

#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

using namespace std::string_view_literals;

constexpr int kMostScans = 500;  // each one of a progressive JPEG costs a pass over the image, and ten are usual

class JpegDecoder {
 public:
  explicit JpegDecoder(const Extent& file) : file_(file) {
    info_.client_data = this;
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = fail;
    errors_.emit_message = [](j_common_ptr, int) {};  // as in Pillow, damage that the library can get past is no error
    jpeg_create_decompress(&info_);
    info_.src = &source_;
    info_.progress = &progress_;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&info_); }

  DecodedImage decode(Decode depth, int shrink) {
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    DecodedImage image = image_of(file_, info_.image_width, info_.image_height);
    image.orientation = orientation_in(block("Exif\0\0"sv), block("http://ns.adobe.com/xap/1.0/"));
    if (depth == Decode::header) return image;

    const bool inks = info_.num_components == 4;
    info_.out_color_space = inks ? JCS_CMYK : JCS_RGB;
    info_.scale_num = 1;
    info_.scale_denom = shrink;
    jpeg_start_decompress(&info_);
    image.width = info_.output_width;
    image.height = info_.output_height;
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

  std::string_view block(std::string_view sign) const {
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view bytes(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (bytes.starts_with(sign)) return bytes;
    }
    return {};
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

}  // namespace

DecodedImage decode_jpeg(const Extent& file, Decode depth, int shrink) {
  return JpegDecoder(file).decode(depth, shrink);
}

}  // namespace vit
