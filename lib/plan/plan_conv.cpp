#include "lib/plan/plan_conv.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "kernels/ops.hpp"
#include "lib/base/error.hpp"
#include "lib/base/table.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/config/values.hpp"
#include "lib/parallel/matmul_cost.hpp"

namespace vit {
namespace {

using Sizes = std::vector<Index>;

constexpr Index kLargest = Index{1} << 20U;

[[noreturn]] void refuse(const char* flag, const std::string& text, const std::string& problem) {
  throw InputError(fmt::format("{} is '{}', {}", flag, printable(text), problem));
}

Sizes read_sizes(const char* flag, const std::string& text, Index least = 1) {
  Sizes sizes;
  double elements = 1;
  for (std::size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
    end = text.find_first_of("xX,", begin);
    try {
      sizes.push_back(values::Whole{least, kLargest}.parse(
          {.form = Setting::Form::scalar, .items = {text.substr(begin, end - begin)}}));
    } catch (const values::BadValue& error) {
      refuse(flag, text, fmt::format("and each of its sizes {}", error.what()));
    }
    elements *= static_cast<double>(sizes.back());
  }
  if (elements > 0x1p50) refuse(flag, text, "which is more than any machine holds");
  return sizes;
}

ConvGeometry read_geometry(const ConvQuestion& question, const Sizes& input, const Sizes& weight) {
  if (input.size() < 3 || input.size() > 5)
    refuse("--input", question.input, "and must give samples, channels and 1 to 3 spatial sizes, as in 64x3x32x32");
  const std::size_t dims = input.size() - 2;
  if (weight.size() != input.size() || weight[1] != input[1]) {
    refuse("--weight", question.weight,
           fmt::format("and must give output channels, the input's {} and {}", counted(input[1], "channel"),
                       counted(static_cast<Index>(dims), "kernel size")));
  }
  const auto for_each_dim = [&](const char* flag, const std::string& text, Index least) {
    Sizes sizes = read_sizes(flag, text, least);
    if (sizes.size() != 1 && sizes.size() != dims)
      refuse(flag, text, "and must be one size, or one for each dimension");
    sizes.resize(dims, Index{sizes[0]});
    return sizes;
  };
  const Sizes stride = for_each_dim("--stride", question.stride, 1);
  const Sizes padding = for_each_dim("--padding", question.padding, 0);
  ConvGeometry geometry;
  double output = static_cast<double>(input[0]) * static_cast<double>(weight[0]);
  for (std::size_t i = 0, dim = 3 - dims; i < dims; ++i, ++dim) {
    geometry.input[dim] = input[2 + i];
    geometry.kernel[dim] = weight[2 + i];
    geometry.stride[dim] = stride[i];
    geometry.padding[dim] = padding[i];
    if (weight[2 + i] > input[2 + i] + 2 * padding[i])
      refuse("--weight", question.weight, "whose kernel is larger than the padded input");
    output *= static_cast<double>(geometry.output(dim));
  }
  if (output > 0x1p50) refuse("--weight", question.weight, "whose output is more than any machine holds");
  return geometry;
}

Mesh read_mesh(const std::string& text) {
  Sizes sizes = read_sizes("--mesh", text);
  if (sizes.size() == 1) sizes.insert(sizes.begin(), 1);  // as in 1D
  if (sizes.size() != 2 || sizes[0] * sizes[1] > kLargest)
    refuse("--mesh", text, fmt::format("and must give two axes, as in 2x4, of at most {} ranks in all", kLargest));
  return {*find_mode("2d", false), {1, 1, 1, 1, static_cast<int>(sizes[0]), static_cast<int>(sizes[1]), 1}, all_axes()};
}

}  // namespace

void plan_conv(const ConvQuestion& question, bool json, std::ostream& out) {
  const Sizes input = read_sizes("--input", question.input);
  const Sizes weight = read_sizes("--weight", question.weight);
  const ConvGeometry geometry = read_geometry(question, input, weight);
  const Mesh mesh = read_mesh(question.mesh);
  const Place busiest(mesh, 0);
  const Range samples{0, input[0]};

  Table table({"output = input x weight", "forward FLOPs", "backward FLOPs", "parameters", "activations", "sent"});
  std::vector<std::string> objects;
  for (const ConvStrategy& strategy : conv_strategies()) {
    const MatmulPlan plan(busiest, conv_roles(mesh, strategy, Overlap::windows), {input[1]}, {weight[0]},
                          geometry.taps());
    const MatmulCost cost(busiest, plan, {samples, {0, geometry.inputs()}}, {samples, {0, geometry.outputs()}},
                          question.bias);
    const double sent = cost.y_sent + cost.dx_sent + cost.dw_sent;
    const auto bytes = [](double count) { return format_bytes(static_cast<Index>(count)); };
    table.add({strategy.name, fmt::format("{:.3g}", cost.flops), fmt::format("{:.3g}", 2 * cost.flops),
               bytes(cost.parameter_bytes), bytes(cost.activation_bytes), bytes(sent)});
    objects.push_back(fmt::format(R"({{"name": "{}", "forward_flops": {}, "backward_flops": {}, )"
                                  R"("parameter_bytes": {}, "activation_bytes": {}, "comm_bytes": {}}})",
                                  strategy.name, cost.flops, 2 * cost.flops, cost.parameter_bytes,
                                  cost.activation_bytes, sent));
  }
  if (json) {
    out << fmt::format("{{\"strategies\": [\n{}\n]}}\n", fmt::join(objects, ",\n"));
  } else {
    out << "One step in fp32 on the busiest rank, with the input's gradient.\n"
           "S0 is split over axis 0, S01 over both, and R is replicated. The input is [samples, in] and the weight "
           "[in, "
           "out].\n\n"
        << table.text();
  }
}

}  // namespace vit
