// A block is cut into chunks of the inner dimension, and each chunk into strips of columns. A chunk of a stays in the
// second-level cache while all strips of b pass over it.
#include "kernels/cpu/matmul_block.hpp"

#include <bit>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/tiles.hpp"

namespace vit::cpu {
namespace {

// Each further chunk sends the sums through memory once more. A transposed a is packed, and so is in cache twice.
constexpr Index kChunkWords = 768;
constexpr Index kTransposedChunkWords = 128;

struct Workspaces {
  Workspace a, b, sums, bias;
};
thread_local Workspaces workspaces;

// Chunks are about equally long, and whole steps of the inner loop. Those along the rows of a are whole cache lines.
Index chunk_words_for(Index words, bool transpose_a) {
  const Index chunks = ceil_div(words, transpose_a ? kTransposedChunkWords : kChunkWords);
  return round_up(ceil_div(words, chunks), transpose_a ? 8 : 16);
}

Tensor part(const Tensor& stored, Range rows, Range cols, bool transposed = false) {
  if (!stored.given()) return {};
  return transposed ? stored.row_range(cols).col_range(rows) : stored.row_range(rows).col_range(cols);
}

// The epilogue as a tile can apply it in registers: result = (out + plus) x times.
struct TileEpilogue {
  Tensor result;
  Tensor plus;
  Tensor times;
  bool complete = false;  // otherwise the epilogue still has to run on the result
};

TileEpilogue tile_epilogue(const MatMul& op, DType word) {
  const Tensor so_far = op.accumulate ? op.out : Tensor{};
  const auto* backward = std::get_if<GeluBackward>(&op.epilogue);
  if (backward != nullptr && backward->saved.dtype == word) return {op.out, so_far, backward->saved, true};
  const auto* copy = std::get_if<DropoutAdd>(&op.epilogue);
  if (copy != nullptr && !op.accumulate && !copy->dropout.active() && !copy->drop_path.active() &&
      copy->plus.dtype == DType::f32)
    return {copy->to, copy->plus, {}, true};
  return {op.out, so_far, {}, std::holds_alternative<std::monostate>(op.epilogue)};
}

// What an epilogue that runs on its own touches besides the result.
Tensor other_operand(const Epilogue& epilogue) {
  if (const auto* gelu = std::get_if<Gelu>(&epilogue)) return gelu->y;
  if (const auto* backward = std::get_if<GeluBackward>(&epilogue)) return backward->saved;
  const auto* copy = std::get_if<DropoutAdd>(&epilogue);
  return copy != nullptr ? copy->to : Tensor{};
}

Tensor columns(const Tensor& tensor, Range cols) { return part(tensor, {0, tensor.rows}, cols); }

void run_on(const Gelu& op, Range rows, Range cols) { gelu({op.form, columns(op.x, cols), columns(op.y, cols)}, rows); }

void run_on(const GeluBackward& op, Range rows, Range cols) {
  gelu_backward({op.form, columns(op.saved, cols), columns(op.grad, cols)}, rows);
}

void run_on(DropoutAdd op, Range rows, Range cols) {
  for (Tensor* tensor : {&op.from, &op.to, &op.plus}) *tensor = columns(*tensor, cols);
  op.offset.first_feature += cols.begin;
  copy(op, rows);
}

class BlockMultiplier {
 public:
  BlockMultiplier(const MatMul& op, const MatMulBlock& block, const MatMulBlock& next, PackedB packed_b)
      : op_(op), block_(block), next_(next), packed_b_(packed_b) {}

  void run() const {
    for (Index chunk = 0; chunk < chunks_; ++chunk) {
      const Tensor a = words_of_a(chunk);
      for (Index strip = 0; strip < strips_; ++strip) {
        Prefetcher::Tensors wanted = needed_after(chunk, strip);
        Prefetcher ahead(wanted);
        const Tensor b = words_of_b(chunk, strip);
        multiply(a, b, chunk, strip, ahead);
        if (op_.b_sums.given() && block_.rows.begin == 0) add_to_b_sums(b, cols_of(block_, strip), ahead);
      }
    }
  }

 private:
  Range inner_of(const MatMulBlock& block, Index chunk) const {
    const Range words = Range{chunk, chunk + 1}.scaled(chunk_words_).scaled(size_of(DType::f32) / size_of(word_));
    return block.inner.overlap({block.inner.begin + words.begin, block.inner.begin + words.end});
  }
  Range cols_of(const MatMulBlock& block, Index strip) const {
    return block.cols.overlap({block.cols.begin + strip * width_, block.cols.begin + (strip + 1) * width_});
  }
  Tensor a_of(const MatMulBlock& block, Index chunk) const {
    return part(op_.a, block.rows, inner_of(block, chunk), op_.transpose_a);
  }
  Tensor b_of(const MatMulBlock& block, Index chunk, Index strip) const {
    return part(op_.b, inner_of(block, chunk), cols_of(block, strip), op_.transpose_b);
  }
  Tensor packed_strip(Index chunk, Index strip) const {
    const Index first = packed_b_ == PackedB::discard ? 0 : (chunk * strips_ + strip) * chunk_words_;
    return packed_.row_range({first, first + words_for(inner_of(block_, chunk).size(), word_)});
  }

  // A tile walks down a transposed a, whose rows would share a few of the cache's sets if their length is round.
  // Those of the copy are an odd number of cache lines apart. For f32, it pays off only once enough strips use it.
  Tensor words_of_a(Index chunk) const {
    constexpr Index kStripsWorthCopying = 8;
    const Tensor a = a_of(block_, chunk);
    if (!op_.transpose_a) return words_along_rows(a, word_, workspaces.a);
    if (a.dtype == DType::f32 && strips_ < kStripsWorthCopying) return a;
    const Tensor words = workspaces.a.matrix(words_for(a.rows, word_), round_up(a.cols, 32) + 16);
    pack(a, word_, words);
    return words;
  }

  Tensor words_of_b(Index chunk, Index strip) const {
    const Tensor words = packed_strip(chunk, strip);
    if (packed_b_ != PackedB::reuse)
      (op_.transpose_b ? pack_transposed : pack)(b_of(block_, chunk, strip), word_, words);
    return words;
  }

  // During a strip we fetch its share of the next chunk of a, and all else that the following strip needs.
  Prefetcher::Tensors needed_after(Index chunk, Index strip) const {
    const bool last_chunk = chunk + 1 == chunks_;
    const Tensor next_a = last_chunk ? a_of(next_, 0) : a_of(block_, chunk + 1);
    Prefetcher::Tensors wanted{next_a.given() ? next_a.row_range(Range{0, next_a.rows}.share(strips_, strip)) : next_a};

    const Index following = (chunk * strips_ + strip + 1) % (chunks_ * strips_);
    const MatMulBlock& block = following == 0 ? next_ : block_;
    chunk = following / strips_;
    strip = following % strips_;
    const Range cols = cols_of(block, strip);
    if (chunk + 1 == chunks_) {
      wanted[1] = part(epilogue_.result, block.rows, cols);
      if (const Tensor other = other_operand(op_.epilogue); other.data != epilogue_.result.data)
        wanted[2] = part(other, block.rows, cols);
    } else if (chunk == 0) {
      wanted[1] = part(epilogue_.plus, block.rows, cols);
    }
    const bool is_packed = following == 0 ? packed_b_ != PackedB::discard : packed_b_ == PackedB::reuse;
    const Tensor words = packed_strip(chunk, strip);
    wanted[3] = is_packed ? words.reshaped(1, words.size()) : b_of(block, chunk, strip);
    return wanted;
  }

  // Between chunks, the sums wait in f32. They also pass through that buffer if a tile cannot store the result,
  // because of its type or because its rows end within a vector.
  void multiply(const Tensor& a, const Tensor& b, Index chunk, Index strip, Prefetcher& ahead) const {
    const Range rows = block_.rows;
    const Range cols = cols_of(block_, strip);
    const Range padded{0, round_up(cols.size(), vector_width())};
    const Tensor sums = part(sums_, (chunks_ > 1 ? Range{strip, strip + 1} : Range{0, 1}).scaled(rows.size()), padded);
    const Tensor result = part(epilogue_.result, rows, cols);
    const bool whole = padded.size() == cols.size();
    const bool stores = tiles_can_store(result, word_);
    const bool last = chunk + 1 == chunks_;

    TileMatMul tiles{word_, a, b, last && stores ? result : sums, ahead, op_.transpose_a};
    tiles.plus = chunk > 0 ? sums : part(epilogue_.plus, rows, cols);
    if (chunk == 0 && tiles.plus.given() && (!whole || tiles.plus.dtype != DType::f32)) {
      pack(tiles.plus, DType::f32, sums);
      tiles.plus = sums;
    }
    if (chunk == 0 && op_.bias.given()) {
      pack(op_.bias.col_range(cols), DType::f32, bias_);
      tiles.bias = bias_.row(0);
    }
    if (last && whole) tiles.times = part(epilogue_.times, rows, cols);
    multiply_tiles(tiles);

    if (!last) return;
    if (!stores) copy({.from = sums.col_range({0, cols.size()}), .to = result}, {0, rows.size()});
    if (!epilogue_.complete || (epilogue_.times.given() && !whole))
      run_epilogue(op_.epilogue, op_.out, [&](const auto& epilogue) { run_on(epilogue, rows, cols); });
  }

  // The sum of b's rows is a row of ones times b.
  void add_to_b_sums(const Tensor& b, Range cols, Prefetcher& ahead) const {
    float ones = word_ == DType::f32 ? 1.0F : std::bit_cast<float>(0x3F803F80);
    const Tensor a = Tensor{reinterpret_cast<std::byte*>(&ones), DType::f32, 1, 1}.repeated(b.rows);
    multiply_tiles({word_, a, b, bias_.col_range({0, round_up(cols.size(), vector_width())}), ahead, true});
    column_sum(bias_.col_range({0, cols.size()}), {0, 1}, op_.b_sums.row(0) + cols.begin);
  }

  const MatMul& op_;
  const MatMulBlock& block_;
  const MatMulBlock& next_;
  PackedB packed_b_;
  DType word_ = word_type(op_.a.dtype);
  TileEpilogue epilogue_ = tile_epilogue(op_, word_);
  Index width_ = strip_width();
  Index strips_ = ceil_div(block_.cols.size(), width_);
  Index words_ = words_for(block_.inner.size(), word_);
  Index chunk_words_ = chunk_words_for(words_, op_.transpose_a);
  Index chunks_ = ceil_div(words_, chunk_words_);
  Tensor packed_ = workspaces.b.matrix((packed_b_ == PackedB::discard ? 1 : chunks_ * strips_) * chunk_words_, width_);
  Tensor sums_ = workspaces.sums.matrix((chunks_ > 1 ? strips_ : 1) * block_.rows.size(), width_);
  Tensor bias_ = workspaces.bias.matrix(1, width_);
};

}  // namespace

void multiply_block(const MatMul& op, const MatMulBlock& block, const MatMulBlock& next, PackedB packed_b) {
  BlockMultiplier(op, block, next, packed_b).run();
}

}  // namespace vit::cpu
