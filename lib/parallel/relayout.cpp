#include "lib/parallel/relayout.hpp"

namespace vit {
namespace {

// A part of [samples, tokens, features].
struct Box {
  Rows rows;
  Range features;

  bool empty() const { return rows.size() == 0 || features.empty(); }
  double size() const { return static_cast<double>(rows.size()) * static_cast<double>(features.size()); }
  Box overlap(const Box& other) const {
    return {{rows.samples.overlap(other.rows.samples), rows.tokens.overlap(other.rows.tokens)},
            features.overlap(other.features)};
  }
};

Box box_of(const Place& place, const Layout& layout, const Rows& rows, Index features) {
  return {layout.shard(place, rows), place.shard({0, features}, layout.features)};
}

// A dense tensor, and the box that it holds.
struct Held {
  Tensor tensor;
  Box box;

  // All tokens of these samples, or these tokens of one sample.
  Tensor rows(Range samples, Range tokens, Range features) const {
    const Range all = samples.relative_to(box.rows.samples).scaled(box.rows.tokens.size());
    return tensor
        .row_range({all.begin + tokens.begin - box.rows.tokens.begin, all.end - box.rows.tokens.end + tokens.end})
        .col_range(features.relative_to(box.features));
  }

  // All features, with a row for each sample.
  Tensor samples(const Rows& part) const {
    return by_sample(tensor, box.rows)
        .row_range(part.samples.relative_to(box.rows.samples))
        .col_range(part.tokens.relative_to(box.rows.tokens).scaled(tensor.cols));
  }
};

// Copies what both hold. A tensor has one stride, so cutting both tokens and features takes a copy for each sample.
void copy_overlap(Context& context, const Held& from, const Held& to) {
  const Box part = from.box.overlap(to.box);
  if (part.empty()) return;
  if (from.box.features == to.box.features) return context.run(Copy{from.samples(part.rows), to.samples(part.rows)});
  const auto [samples, tokens] = part.rows;
  const Index at_once = from.box.rows.tokens == to.box.rows.tokens ? samples.size() : 1;
  for (Index first = samples.begin; first < samples.end; first += at_once) {
    const Range some{first, first + at_once};
    context.run(Copy{from.rows(some, tokens, part.features), to.rows(some, tokens, part.features)});
  }
}

// The axes that data crosses: those that split `from`, less the outer ones that split both layouts alike.
Axes crossed_axes(const Mesh& mesh, const Layout& from, const Layout& to) {
  Axes axes;
  for (const auto dim : {&Layout::samples, &Layout::tokens, &Layout::features}) {
    const Axes& old = from.*dim;
    axes.insert(axes.end(), std::mismatch(old.begin(), old.end(), (to.*dim).begin(), (to.*dim).end()).first, old.end());
  }
  return mesh.canonical(axes);
}

}  // namespace

Relayout::Relayout(Context& context, const Layout& from, const Layout& to, Index features)
    : context_(context),
      from_(from),
      to_(to),
      features_(features),
      peers_(context.place.members(crossed_axes(context.place.mesh(), from, to))),
      group_(context.groups.over(crossed_axes(context.place.mesh(), from, to))) {}

Tensor Relayout::run(const Rows& rows, const Tensor& from, Arena& home, DType dtype) const {
  const auto box = [&](int rank, const Layout& layout) {
    return box_of(Place(context_.place.mesh(), rank), layout, rows, features_);
  };
  const auto take = [&](Arena& arena, const Box& part) {
    return Held{arena.take(part.rows.size(), part.features.size(), dtype), part};
  };
  const Held source{from, box(context_.place.rank(), from_)};
  const Held target = take(home, box(context_.place.rank(), to_));
  const auto sent_by = [&](int member) { return target.box.overlap(box(peers_[member], from_)); };

  const Arena::Scope scope(context_.scratch());
  messages_.clear();
  for (int member = 0; member < group_.size(); ++member) {
    if (member == group_.index()) continue;
    if (const Box leaving = source.box.overlap(box(peers_[member], to_)); !leaving.empty()) {
      const Held parcel = take(context_.scratch(), leaving);
      copy_overlap(context_, source, parcel);
      messages_.push_back({Message::Direction::send, member, parcel.tensor});
    }
    if (!sent_by(member).empty())
      messages_.push_back({Message::Direction::receive, member, take(context_.scratch(), sent_by(member)).tensor});
  }
  Pending pending = group_.start(messages_);
  copy_overlap(context_, source, target);
  pending.wait();  // without giving other slices a turn, since they share `messages_`
  for (const auto& [direction, member, parcel] : messages_) {
    if (direction == Message::Direction::receive) copy_overlap(context_, {parcel, sent_by(member)}, target);
  }
  return target.tensor;
}

Tensor Relayout::run(const Rows& rows, const Tensor& from, DType dtype) const {
  const bool same = from_.samples == to_.samples && from_.tokens == to_.tokens && from_.features == to_.features;
  return same && from.dtype == dtype ? from : run(rows, from, context_.scratch(), dtype);
}

double Relayout::arriving(const Place& place, const Layout& from, const Layout& to, const Rows& rows, Index features) {
  const Box target = box_of(place, to, rows, features);
  return target.size() - target.overlap(box_of(place, from, rows, features)).size();
}

}  // namespace vit
