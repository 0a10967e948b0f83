// GIF, through giflib.
#include <fmt/format.h>
#include <gif_lib.h>

#include <memory>
#include <numeric>
#include <utility>

#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

int read_bytes(GifFileType* gif, GifByteType* bytes, int count) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const std::size_t copied = rest.copy(reinterpret_cast<char*>(bytes), count);
  rest.remove_prefix(copied);
  return static_cast<int>(copied);
}

// The rows in the order in which they are stored.
std::vector<Index> row_order(const GifImageDesc& frame) {
  std::vector<Index> rows(frame.Height);
  std::iota(rows.begin(), rows.end(), 0);
  const auto pass_of = [](Index row) {
    return std::pair(row % 8 == 0 ? 0 : row % 4 == 0 ? 1 : row % 2 == 0 ? 2 : 3, row);
  };
  if (frame.Interlace) std::ranges::sort(rows, {}, pass_of);
  return rows;
}

}  // namespace

DecodedImage decode_gif(const Extent& file, Decode depth) {
  const std::string bytes = whole_file(file);
  std::string_view rest = bytes;
  const auto refuse = [&](int error) {
    const char* words = GifErrorString(error);
    file.refuse(fmt::format("this GIF cannot be decoded ({})", words != nullptr ? words : "it has no frame"));
  };
  int error = 0;
  const auto close = [](GifFileType* gif) { DGifCloseFile(gif, nullptr); };
  const std::unique_ptr<GifFileType, decltype(close)> gif(DGifOpen(&rest, read_bytes, &error));
  if (!gif) refuse(error);
  const auto require = [&](int status) {
    if (status != GIF_OK) refuse(gif->Error);
  };

  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  GifRecordType record{};
  for (require(DGifGetRecordType(gif.get(), &record)); record == EXTENSION_RECORD_TYPE;
       require(DGifGetRecordType(gif.get(), &record))) {
    int code = 0;
    GifByteType* block = nullptr;
    require(DGifGetExtension(gif.get(), &code, &block));
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(*block, block + 1, &control);
    while (block != nullptr) require(DGifGetExtensionNext(gif.get(), &block));
  }
  require(record == IMAGE_DESC_RECORD_TYPE ? DGifGetImageDesc(gif.get()) : GIF_ERROR);
  const GifImageDesc& frame = gif->Image;
  DecodedImage image =
      image_of(file, std::max(gif->SWidth, frame.Left + frame.Width), std::max(gif->SHeight, frame.Top + frame.Height));
  if (depth == Decode::header) return image;

  std::vector<GifPixelType> indices(image.width * image.height, std::max(0, control.TransparentColor));
  for (const Index row : frame.Width > 0 ? row_order(frame) : std::vector<Index>{})
    require(DGifGetLine(gif.get(), &indices[(frame.Top + row) * image.width + frame.Left], frame.Width));
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  image.bytes.reserve(3 * indices.size());
  for (const GifPixelType index : indices) {
    const bool is_listed = palette != nullptr && std::cmp_less(index, palette->ColorCount);
    const GifColorType colour = is_listed ? palette->Colors[index] : GifColorType{index, index, index};
    image.bytes.insert(image.bytes.end(), {colour.Red, colour.Green, colour.Blue});
  }
  return image;
}

}  // namespace vit
