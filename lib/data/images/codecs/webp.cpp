// WebP, through libwebp.
#include <webp/demux.h>

#include <memory>

#include "lib/data/images/decoders.hpp"

namespace vit {

DecodedImage decode_webp(const Extent& file, Decode depth) {
  const std::string bytes = whole_file(file);
  const WebPData data{reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
  const auto refuse = [&] { file.refuse("this WebP image is damaged or cut short"); };
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks) refuse();
  DecodedImage image = image_of(file, WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH),
                                WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT));
  if (depth == Decode::header) return image;

  const auto block = [&](const char* name) {
    WebPChunkIterator found{};
    WebPDemuxGetChunk(chunks.get(), name, 1, &found);
    const std::string_view own(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
    WebPDemuxReleaseChunkIterator(&found);
    return own;
  };
  image.orientation = orientation_in(block("EXIF"), block("XMP "));
  // A still image is an animation of one frame.
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> frames(WebPAnimDecoderNew(&data, nullptr),
                                                                                  WebPAnimDecoderDelete);
  std::uint8_t* rgba = nullptr;
  int milliseconds = 0;
  if (!frames || WebPAnimDecoderGetNext(frames.get(), &rgba, &milliseconds) == 0) refuse();
  image.bytes.resize(3 * image.width * image.height);
  for (Index i = 0; i < image.width * image.height; ++i) std::copy_n(rgba + 4 * i, 3, &image.bytes[3 * i]);
  return image;
}

}  // namespace vit
