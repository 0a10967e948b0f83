// The convolutions between an image and its tokens: the stem's, if there is one, and then the patch projection.
#pragma once

#include "lib/config/config.hpp"
#include "lib/nn/dense.hpp"

namespace vit {

struct ConvPlan {
  MatmulPlan matmul;
  std::optional<ConvGeometry> window;  // left out when the patches are cut from the image, and arrive as rows
  Range x_tokens;                      // the positions of its input
  Range y_tokens;
  Index side;  // of its kernel
};

// With `parallel.conv_strategy`, or else with the cheapest for the first rank, whose shards are the largest.
std::vector<ConvPlan> plan_convolutions(const Config& config, const Place& place);
const ConvStrategy& chosen_conv_strategy(const Config& config, const Mesh& mesh);

Linear make_convolution(Context& context, const std::string& name, const ConvPlan& plan, double deviation,
                        FixedElements fixed = {});

// What follows each of the stem's convolutions, and halves its image.
ConvGeometry pooling_after(const ConvGeometry& convolution);

}  // namespace vit
