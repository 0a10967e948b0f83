#include <numeric>

#include "kernels/cpu/kernels.hpp"
#include "lib/comm/rounds.hpp"
#include "lib/engine/device_setup.hpp"
#include "tests/plan/pmpi_shim.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

template <class T>
Tensor view(std::vector<T>& values, Index cols, DType dtype = DType::f32) {
  return {reinterpret_cast<std::byte*>(values.data()), dtype, std::ssize(values) / cols, cols};
}

// Whole numbers, so that sums are exact in any order.
float value_of(int member, Index i) { return static_cast<float>((i % 997 + 1) * (member * member + 1)); }

std::vector<float> values_of(int member, Index count) {
  std::vector<float> values(count);
  for (Index i = 0; i < count; ++i) values[i] = value_of(member, i);
  return values;
}

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// How many of the elements that a member must get from a collective on `values_of` are wrong.
Index count_wrong(const Collective& collective, int members, int member) {
  Index wrong = 0;
  for (int owner = 0; owner < members; ++owner) {
    const Range piece = collective.piece(members, owner).scaled(collective.data.cols);
    for (Index i = piece.begin; i < piece.end && (collective.gathers() || owner == member); ++i) {
      float wanted = 0;
      for (int source = 0; source < members; ++source)
        wanted += collective.sums() || source == owner ? value_of(source, i) : 0;
      wrong += collective.data.row(0)[i] == wanted ? 0 : 1;
    }
  }
  return wrong;
}

void check_collectives(int members, Index rows, Index chunk = World::kChunk) {
  constexpr Index kCols = 5;
  REQUIRE(world().size() >= members);
  if (world().rank() >= members) return;
  const auto transport = world().connector(chunk)(first_ranks(members));
  for (Collective collective : {all_reduce({}), all_gather({}, 2), reduce_scatter({}, 2)}) {
    INFO(collective.name() << " of " << rows << " rows on " << members << " members");
    Group group(members, world().rank(), transport.get());
    std::vector<float> values = values_of(group.index(), rows * kCols);
    collective.data = view(values, kCols);
    start_recording_mpi();
    group.run(collective);
    CHECK(count_wrong(collective, members, group.index()) == 0);
    CHECK(recorded_mpi().bytes == group.bytes_sent());
  }
}

TEST_CASE("collectives are right, and send the bytes that they count", "[.][16 ranks]") {
  for (const int members : {2, 3, 8, 9, 11, 12, 16}) {
    check_collectives(members, 2);
    check_collectives(members, Index{2} * members);
    check_collectives(members, 70, 4);
    world().run_or_fail_on_all_ranks([] {});
  }
  for (const int members : {2, 3, 10}) check_collectives(members, 250'006);  // five chunks, which differ in length
  world().run_or_fail_on_all_ranks([] {});
}

TEST_CASE("small collectives on 16 ranks take a ring's bytes, in two rounds each way", "[.][16 ranks]") {
  REQUIRE(world().size() == 16);
  const auto transport = world().connector()(first_ranks(16));
  std::vector<float> values(32);
  const Tensor data = view(values, 2);
  for (const auto& [collective, passes] :
       {std::pair{all_reduce(data), 2}, {all_gather(data, 1), 1}, {reduce_scatter(data, 1), 1}}) {
    start_recording_mpi();
    Group(16, world().rank(), transport.get()).run(collective);
    CHECK(recorded_mpi().bytes == passes * data.bytes() * 15 / 16);
    CHECK(recorded_mpi().rounds == passes * 2);
  }
}

TEST_CASE("a large group has few levels, and a bucket costs each member a ring's bytes", "[comm]") {
  for (const auto& [members, levels] : {std::pair{1, 0}, {8, 1}, {13, 1}, {26, 2}, {192, 3}, {1000, 4}, {4096, 4}})
    CHECK(count_levels(members) == levels);
  const Tensor bucket{nullptr, DType::f32, 1, Index{1} << 20U};
  for (const int member : {0, 1, 4095}) CHECK(sent_bytes(all_reduce(bucket), 4096, member) == Index{2} * 4095 * 1024);
}

TEST_CASE("a group counts each member's own messages", "[comm]") {
  const Tensor data{nullptr, DType::f32, 8, 5};  // in units of two rows, three members hold 80, 40 and 40 bytes
  const auto sent = [](const Collective& collective, int member) {
    Group group(3, member, nullptr);
    group.run(collective);
    return group.bytes_sent();
  };
  CHECK(sent(all_reduce(data), 2) == Index{4} * 14 * 4);
  CHECK(sent(all_gather(data, 2), 0) == 160);
  CHECK(sent(all_gather(data, 2), 2) == 80);
  CHECK(sent(reduce_scatter(data, 2), 0) == 80);
  CHECK(sent(reduce_scatter(data, 2), 1) == 120);
}

std::vector<std::uint16_t> narrowed(std::vector<float> values, DType dtype) {
  std::vector<std::uint16_t> halves(values.size());
  cpu::copy({.from = view(values, std::ssize(values)), .to = view(halves, std::ssize(values), dtype)}, {0, 1});
  return halves;
}

TEST_CASE("a team adds 16-bit floats in f32, and rounds once", "[.][16 ranks]") {
  constexpr int kMembers = 7;
  constexpr Index kCount = 45;
  REQUIRE(world().size() >= kMembers);
  for (const auto& [dtype, large] : {std::pair{DType::bf16, 256.0F}, {DType::f16, 2048.0F}}) {
    if (world().rank() >= kMembers) break;
    // In 16 bits, `large` + 1 rounds back to `large`. Each member has that addend for some of the elements.
    std::vector<float> values(kCount, 1);
    for (Index i = world().rank(); i < kCount; i += kMembers) values[i] = large;
    std::vector<std::uint16_t> halves = narrowed(values, dtype);
    const auto transport = world().connector()(first_ranks(kMembers));
    Group(kMembers, world().rank(), transport.get()).run(all_reduce(view(halves, 1, dtype)));
    CHECK(halves == narrowed(std::vector(kCount, large + kMembers - 1), dtype));
  }
  world().run_or_fail_on_all_ranks([] {});
}

TEST_CASE("a device's 16-bit sums are right, with even and uneven pieces", "[.][16 ranks]") {
  constexpr int kMembers = 10;
  REQUIRE(world().size() >= kMembers);
  if (world().rank() < kMembers) {
    const World ranks = world().first(kMembers);
    const DeviceSetup setup = set_up_device(job_of(""), ranks, ranks.connector(), 1, {}, 0);
    const auto transport = setup.connect(first_ranks(kMembers));
    Group group(kMembers, ranks.rank(), transport.get());
    Storage storage(*setup.backend);
    for (const auto& [dtype, count] : {std::pair<DType, Index>{DType::bf16, 20}, {DType::bf16, 13}, {DType::f16, 20}}) {
      const auto multiples = [&, dtype = dtype, count = count](int factor) {
        std::vector<float> values(count);
        for (Index i = 0; i < count; ++i) values[i] = static_cast<float>(factor * (i % 7 - 2));
        return narrowed(values, dtype);
      };
      const Tensor data = storage.take(count, 1, dtype);
      for (const Collective& collective : {all_reduce(data), reduce_scatter(data, 1)}) {
        std::vector<std::uint16_t> halves = multiples(group.index());
        setup.backend->run(Upload{halves.data(), data});
        group.run(collective);
        setup.backend->run(Download{data, halves.data()});
        const Range own = collective.gathers() ? Range{0, count} : collective.piece(kMembers, group.index());
        CHECK(std::equal(halves.begin() + own.begin, halves.begin() + own.end, multiples(45).begin() + own.begin));
      }
    }
  }
  world().run_or_fail_on_all_ranks([] {});
}

TEST_CASE("collectives that are under way together finish, in whatever order each rank waits", "[.][16 ranks]") {
  constexpr int kMembers = 10;
  REQUIRE(world().size() >= kMembers);
  if (world().rank() < kMembers) {
    const std::array transports{world().connector()(first_ranks(kMembers)), world().connector()(first_ranks(kMembers))};
    std::vector<std::vector<float>> values(12);  // more than a group moves at once
    std::vector<Collective> collectives;
    std::vector<Pending> pending;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Tensor data = view(values[i] = values_of(world().rank(), i % 5 == 0 ? 300'001 : 7), 1);
      collectives.push_back(std::array{all_reduce(data), all_gather(data, 1), reduce_scatter(data, 1)}.at(i % 3));
      pending.push_back(Group(kMembers, world().rank(), transports.at(i % 2).get()).start(collectives.back()));
    }
    for (std::size_t turn = 0; turn < values.size(); ++turn) {
      const std::size_t i = (5 * turn + world().rank()) % values.size();
      pending[i].wait();
      CHECK(count_wrong(collectives[i], kMembers, world().rank()) == 0);
    }
  }
  world().run_or_fail_on_all_ranks([] {});
}

TEST_CASE("a long message arrives as chunks", "[.][16 ranks]") {
  using enum Message::Direction;
  REQUIRE(world().size() >= 2);
  if (world().rank() < 2) {
    const auto transport = world().connector(7)({0, 1});
    Group group(2, world().rank(), transport.get());
    const std::vector<float> sent = values_of(0, 20);
    std::vector<float> values = values_of(world().rank(), 20);
    const Tensor all = view(values, 1);
    std::vector<Message> messages{{send, 1, all}};
    if (world().rank() == 1) {
      messages.clear();
      for (const Range chunk : {Range{0, 7}, {7, 14}, {14, 20}}) messages.push_back({receive, 0, all.row_range(chunk)});
    }
    group.start(messages).wait();
    CHECK(values == sent);

    values = values_of(world().rank(), 20);
    world().rank() == 0 ? world().send(1, values, 7) : world().receive(0, values, 7);
    CHECK(values == sent);
  }
  world().run_or_fail_on_all_ranks([] {});
}

// It takes 2 GiB a rank, so ctest leaves it out: mpirun -np 2 vit_tests '[past 2^31]'
TEST_CASE("more elements than MPI can count are gathered", "[.][past 2^31]") {
  REQUIRE(world().size() == 2);
  std::vector<std::byte> bytes((std::size_t{1} << 31U) + 6, static_cast<std::byte>(world().rank() + 1));
  const auto transport = world().connector()({0, 1});
  Group(2, world().rank(), transport.get()).run(all_gather({bytes.data(), DType::u8, std::ssize(bytes), 1}, 1));
  const auto middle = bytes.begin() + std::ssize(bytes) / 2;
  CHECK(std::all_of(bytes.begin(), middle, [](std::byte value) { return value == std::byte{1}; }));
  CHECK(std::all_of(middle, bytes.end(), [](std::byte value) { return value == std::byte{2}; }));
}

}  // namespace
}  // namespace vit::test
