// The CPU's kernels. Each does one thread's part of an operation, and the backend deals out the parts.
#pragma once

#include "kernels/formulas.hpp"

namespace vit::cpu {

// The vector instructions that these kernels run on.
const char* simd_target();

void copy(const DropoutAdd& op, Range rows);
void multiply_elements(const Multiply& op, Range rows);
void gelu(const Gelu& op, Range rows);
void gelu_backward(const GeluBackward& op, Range rows);
void swiglu(const SwiGlu& op, Range rows);
void swiglu_backward(const SwiGluBackward& op, Range rows);
void rope(const Rope& op, Range rows);
void column_sum(const Tensor& x, Range rows, float* sums);
void extract_patches(const ExtractPatches& op, Range rows);

void lookup(const Lookup& op, Range rows);
void lookup_backward(const LookupBackward& op, Range features);

void row_moments(const RowMoments& op, Range rows);
void layer_norm(const LayerNorm& op, Range rows);
void layer_norm_sums(const LayerNormSums& op, Range rows);
// Adds to `sums`, which is [d_gain, d_bias], instead of to the operation's own.
void layer_norm_backward(const LayerNormBackward& op, Range rows, float* sums);

// The work on each key head of each sample is cut into `parts` tasks. Their number changes no bit of the result.
void attention(const Attention& op, Index parts, Range tasks);
void attention_backward(const AttentionBackward& op, Index parts, Range tasks);
void merge_attention(const MergeAttention& op, Range rows);

void sort_pairs(const SortPairs& op);
void dispatch(const Dispatch& op, Range sorted_rows);
void combine(const Combine& op, Range tokens);
void gated_swiglu(const GatedSwiGlu& op, Range rows);
void gated_swiglu_backward(const GatedSwiGluBackward& op, Range rows);

void summarise_logits(const SummariseLogits& op, Range rows);
void cross_entropy(const CrossEntropy& op, Range rows);
void add_to_totals(const CrossEntropy& op);  // row by row, on one thread

double sum_squares(const Tensor& vector, Range elements);
void adamw(const AdamW& op, Range elements);
void sgd(const Sgd& op, Range elements);
void nesterov(const Nesterov& op, Range elements);

}  // namespace vit::cpu
