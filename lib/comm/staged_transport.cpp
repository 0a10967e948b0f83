#include "lib/comm/staged_transport.hpp"

#include <map>
#include <utility>
#include <vector>

namespace vit {
namespace {

class StagedTransport final : public Transport {
 public:
  StagedTransport(Backend& backend, std::unique_ptr<Transport> host, int size, int index)
      : backend_(backend), host_(std::move(host)), size_(size), index_(index) {}

  int start(const Collective& collective) override {
    const Range all{0, collective.data.rows};
    const Range own = collective.piece(size_, index_);
    Flight flight;
    Collective staged = collective;
    staged.data = stage(collective.data, collective.sums() ? all : own, collective.gathers() ? all : own, flight);
    return keep(host_->start(staged), std::move(flight));
  }

  int start(std::span<const Message> messages) override {
    Flight flight;
    std::vector<Message> staged(messages.begin(), messages.end());
    for (auto& [direction, peer, data] : staged) {
      const Range all{0, data.rows};
      data = direction == Message::Direction::send ? stage(data, all, {}, flight) : stage(data, {}, all, flight);
    }
    return keep(host_->start(staged), std::move(flight));
  }

  void wait(int ticket) override {
    host_->wait(ticket);
    upload_arrivals(ticket);
    flights_.erase(ticket);
  }

  bool wait_for_receives(int ticket) override {
    if (!host_->wait_for_receives(ticket)) return false;
    upload_arrivals(ticket);
    return true;
  }

  void advance() override { host_->advance(); }

 private:
  struct Flight {
    std::vector<std::vector<std::byte>> copies;
    std::vector<Upload> arrivals;
  };

  // The host's twin of a tensor. Only the rows that leave are copied out, and only those that arrive are copied back.
  Tensor stage(const Tensor& tensor, Range leaving, Range arriving, Flight& flight) {
    const Tensor twin{flight.copies.emplace_back(tensor.bytes()).data(), tensor.dtype, tensor.rows, tensor.cols};
    backend_.run(Download{tensor.row_range(leaving), twin.row_range(leaving).data});
    flight.arrivals.push_back({twin.row_range(arriving).data, tensor.row_range(arriving)});
    return twin;
  }

  void upload_arrivals(int ticket) {
    for (const Upload& arrival : std::exchange(flights_.at(ticket).arrivals, {})) backend_.run(arrival);
  }

  int keep(int ticket, Flight flight) {
    flights_.emplace(ticket, std::move(flight));
    return ticket;
  }

  Backend& backend_;
  std::unique_ptr<Transport> host_;
  int size_;
  int index_;
  std::map<int, Flight> flights_;
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(Backend& backend, std::unique_ptr<Transport> host, int size,
                                                 int index) {
  return std::make_unique<StagedTransport>(backend, std::move(host), size, index);
}

}  // namespace vit
