#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/range.hpp"

namespace vit::report {

// How far a run has come: in steps, in images or tokens, and in seconds of training.
using Clocks = std::array<double, 3>;

// A curve of any length in bounded memory. When it is full, neighbours merge, and keep their extremes.
class Series {
 public:
  struct Point {
    Clocks at;  // the mean, as `value` is
    double value;
    double least;
    double most;
    Index count;
  };

  void add(const Clocks& at, double value) {
    if (points_.size() == kMostPoints && points_.back().count == width_) halve();
    const Point point{at, value, value, value, 1};
    if (points_.empty() || points_.back().count == width_) return points_.push_back(point);
    points_.back() = merged(points_.back(), point);
  }

  const std::vector<Point>& points() const { return points_; }

 private:
  static constexpr std::size_t kMostPoints = 256;

  static Point merged(Point a, const Point& b) {
    a.count += b.count;
    const double share = static_cast<double>(b.count) / static_cast<double>(a.count);
    for (std::size_t i = 0; i < a.at.size(); ++i) a.at[i] += share * (b.at[i] - a.at[i]);
    return {a.at, a.value + share * (b.value - a.value), std::min(a.least, b.least), std::max(a.most, b.most), a.count};
  }

  void halve() {
    for (std::size_t i = 0; i < kMostPoints / 2; ++i) points_[i] = merged(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMostPoints / 2);
    width_ *= 2;
  }

  std::vector<Point> points_;
  Index width_ = 1;  // values in a full point
};

}  // namespace vit::report
