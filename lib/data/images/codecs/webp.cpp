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

  if (WebPChunkIterator exif{}; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    const std::string_view block(reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size);
    image.orientation = exif_orientation(block.substr(block.starts_with({"Exif\0\0", 6}) ? 6 : 0));
    WebPDemuxReleaseChunkIterator(&exif);
  }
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
