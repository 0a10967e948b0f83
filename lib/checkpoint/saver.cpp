#include "lib/checkpoint/saver.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/checkpoint/part.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

constexpr Index kMibValues = (Index{1} << 20U) / sizeof(float);
static_assert(kMibValues % kBlockValues == 0);

template <class T>
bool ready(const std::future<T>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

Saver::Saver(const Config& config, const World& world, Backend& backend, Manifest plan, std::vector<Tensor> tensors,
             HubFiles files, std::function<void()> before_commit)
    : config_(config),
      world_(world),
      backend_(backend),
      directory_(config.output.dir),
      manifest_(std::move(plan)),
      texts_(std::move(files)),
      tensors_(std::move(tensors)),
      before_commit_(std::move(before_commit)) {
  for (const auto& [name, text] : texts_) manifest_.files[name] = checksum(text);
  manifest_.config = checksum(texts_[kConfigFile] = config.to_yaml());
}

Index Saver::buffer_bytes(const Config& config, const Manifest& plan, int rank) {
  if (config.checkpoint.keep == 0) return 0;
  return std::min(plan.parts[rank].values, config.checkpoint.buffer_mib * kMibValues) * Index{sizeof(float)};
}

void Saver::save(const Progress& progress, Pace pace) {
  if (config_.checkpoint.keep == 0) return;
  finish();
  manifest_.progress = progress;
  try {
    write(pace == Pace::overlapped ? config_.checkpoint.buffer_mib * kMibValues : kMibValues);
  } catch (const std::runtime_error&) {
    std::promise<Checksum> failed;  // so that the others hear of it as they would of the thread's failure
    failed.set_exception(std::current_exception());
    writing_ = failed.get_future();
  }
  if (pace == Pace::at_once) finish();
}

// What the buffer cannot hold is written first, through it, and the thread gets the rest.
void Saver::write(Index most_buffered) {
  const std::string folder = directory_.partial_path(manifest_.progress.step);
  std::filesystem::create_directory(folder);
  PartWriter part(part_path(folder, world_.rank()));
  const Index values = manifest_.parts[world_.rank()].values;
  const Index excess = round_up(std::max<Index>(0, values - most_buffered), kBlockValues);
  buffer_.reserve(std::min(values, most_buffered));
  for (Index first = 0; first < excess; first += kMibValues) {
    download({first, std::min(excess, first + kMibValues)});
    part.append(buffer_);
  }
  download({excess, values});
  writing_ = std::async(std::launch::async, [this, part = std::move(part)]() mutable {
    PartWriter own = std::move(part);  // closes the file when the thread ends
    own.append(buffer_);
    return own.finish();
  });
}

// Fills the buffer with these values of this rank's part.
void Saver::download(Range values) {
  buffer_.resize(values.size());
  Range place;
  for (const Tensor& tensor : tensors_) {
    place = {place.end, place.end + tensor.cols};
    const Range wanted = place.overlap(values);
    if (!wanted.empty())
      backend_.run(Download{tensor.col_range(wanted.relative_to(place)), &buffer_[wanted.begin - values.begin]});
  }
}

void Saver::advance() {
  if (committing_.valid() && ready(committing_)) committing_.get();
  if (!writing_.valid()) return;
  Index busy = ready(writing_) ? 0 : 1;
  world_.max({&busy, 1});
  if (busy == 0) commit();
}

void Saver::finish() {
  if (writing_.valid()) commit();
  world_.run_or_fail_on_all_ranks([&] {
    if (committing_.valid()) committing_.get();
  });
}

void Saver::commit() {
  std::vector<Index> checksums(world_.size(), std::numeric_limits<Index>::min());
  const auto failure = [this](const std::exception& error) {
    std::error_code ignored;
    if (world_.rank() == 0) std::filesystem::remove_all(directory_.partial_path(manifest_.progress.step), ignored);
    return fmt::format("{}. The checkpoint of step {} was not saved, and earlier ones are unharmed", error.what(),
                       manifest_.progress.step);
  };
  try {
    world_.run_or_fail_on_all_ranks([&] { checksums[world_.rank()] = static_cast<Index>(writing_.get()); });
  } catch (const RunError& error) {
    throw RunError(failure(error));
  }
  world_.max(checksums);
  if (world_.rank() != 0) return;
  for (int rank = 0; rank < world_.size(); ++rank) manifest_.parts[rank].checksum = checksums[rank];
  committing_ = std::async(std::launch::async, [this, failure] {
    try {
      before_commit_();
      directory_.commit(manifest_, texts_, config_.checkpoint.keep);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(failure(error));
    }
  });
}

}  // namespace vit
