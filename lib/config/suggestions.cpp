#include "lib/config/suggestions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <utility>

#include "lib/base/text.hpp"
#include "lib/config/keys.hpp"

namespace vit {
namespace {

struct Synonyms {
  std::string_view key;
  std::vector<std::string_view> names;  // the ends of keys or flags
};

// The names that ColossalAI, PaddleNLP, Megatron-LM and Hugging Face use.
const std::vector<Synonyms>& synonyms() {
  static const std::vector<Synonyms> table{
      {"precision", {"fp16", "bf16", "tf32", "mixed_precision", "dtype", "torch_dtype"}},
      {"model.image_size", {"img_size", "img_h", "img_w"}},
      {"model.patch_size", {"patch_dim"}},
      {"model.hidden_size", {"embed_dim", "n_embd"}},
      {"model.num_hidden_layers", {"num_layers", "n_layer", "model.depth"}},
      {"model.num_attention_heads", {"num_heads", "n_head"}},
      {"model.intermediate_size", {"ffn_hidden_size", "mlp_ratio"}},
      {"model.num_labels", {"num_classes", "class_num"}},
      {"model.layer_norm_eps", {"norm_epsilon", "layernorm_epsilon", "layer_norm_epsilon", "rms_norm_eps"}},
      {"model.initializer_range", {"init_method_std"}},
      {"model.hidden_dropout_prob", {"hidden_dropout", "dropout", "drop_rate"}},
      {"model.attention_probs_dropout_prob", {"attention_dropout", "attn_drop_rate"}},
      {"model.drop_path_rate", {"drop_path"}},
      {"model.init_from", {"model_name_or_path", "pretrained_checkpoint", "pretrained_model", "pretrained"}},
      {"model.num_experts", {"num_local_experts"}},
      {"model.num_experts_per_tok", {"moe_router_topk"}},
      {"model.router_aux_loss_coef", {"moe_aux_loss_coeff"}},
      {"lora.r", {"lora_r", "lora_rank", "lora.rank"}},
      {"lora.alpha", {"lora_alpha"}},
      {"lora.dropout", {"lora_dropout"}},
      {"lora.target_modules", {"lora_target_modules"}},
      {"parallel.ep_size", {"expert_model_parallel_size", "expert_parallel_degree"}},
      {"parallel.tp_mode", {"tensor.mode", "tensor_parallel_mode"}},
      {"parallel.tp_size",
       {"tensor", "tensor.size", "tensor_parallel_size", "tensor_model_parallel_size", "tensor_parallel_degree",
        "mp_degree"}},
      {"parallel.tp_depth", {"tensor.depth"}},
      {"parallel.sequence_parallel", {"enable_sequence_parallelism"}},
      {"parallel.pp_size",
       {"pipeline", "pipeline.size", "pipeline_parallel_size", "pipeline_model_parallel_size",
        "pipeline_parallel_degree", "pp_degree"}},
      {"parallel.num_microbatches",
       {"num_micro_batches", "gradient_accumulation_steps", "gradient_accumulation", "accumulate_steps",
        "micro_batch_size", "microbatch_size"}},
      {"parallel.pp_schedule", {"pp_style"}},
      {"parallel.virtual_pp_size",
       {"num_model_chunks", "virtual_pp_degree", "num_virtual_stages_per_pipeline_rank",
        "virtual_pipeline_model_parallel_size"}},
      {"parallel.sharding_size", {"sharding_parallel_degree", "sharding_degree"}},
      {"parallel.sharding_stage", {"zero_stage", "zero", "sharding", "use_distributed_optimizer", "fsdp"}},
      {"parallel.sep_size", {"sp_size", "context_parallel_size", "sep_parallel_degree", "sep_degree"}},
      {"parallel.sep_mode", {"sequence_parallelism_mode", "cp_comm_type"}},
      {"parallel.dp_size", {"parallel.data", "data_parallel_size", "data_parallel_degree", "dp_degree"}},
      {"parallel.topo_order", {"hybrid_parallel_topo_order"}},
      {"parallel.recompute",
       {"gradient_checkpointing", "recompute_granularity", "recompute_activations", "use_recompute",
        "model.checkpoint"}},
      {"parallel.timeout_seconds", {"ddp_timeout", "distributed_timeout_minutes"}},
      {"data.path", {"data_path", "data_dir", "train_dir", "dataset_name", "input_dir", "data.dir", "data.root"}},
      {"data.sequence_length", {"seq_length", "max_seq_length", "block_size"}},
      {"data.mean", {"image_mean"}},
      {"data.std", {"image_std"}},
      {"data.drop_last", {"dataloader_drop_last"}},
      {"data.threads", {"num_workers", "dataloader_num_workers"}},
      {"data.max_train_images", {"max_train_samples"}},
      {"data.max_test_images", {"max_eval_samples"}},
      {"train.batch_size", {"global_batch_size", "per_device_train_batch_size", "train_batch_size"}},
      {"train.epochs", {"num_train_epochs", "num_epochs", "max_epochs"}},
      {"train.steps", {"train_iters", "max_iters", "max_steps"}},
      {"train.eval_every_steps", {"eval_steps", "eval_interval"}},
      {"train.metric_for_best_model", {"load_best_model_at_end", "eval_metric"}},
      {"train.early_stopping_patience", {"early_stopping", "patience"}},
      {"train.grad_clip", {"max_grad_norm", "clip_grad", "clip_grad_norm", "max_norm"}},
      {"train.label_smoothing", {"label_smoothing_factor"}},
      {"train.weight_average", {"ema", "ema_decay"}},
      {"optimizer.name", {"optim", "optimizer.type"}},
      {"optimizer.lr", {"learning_rate"}},
      {"optimizer.layer_decay", {"layerwise_lr_decay", "lr_layer_decay"}},
      {"optimizer.betas", {"adam_beta1", "adam_beta2", "beta1", "beta2"}},
      {"optimizer.eps", {"adam_epsilon", "adam_eps", "epsilon"}},
      {"optimizer.momentum", {"sgd_momentum"}},
      {"schedule.name", {"lr_scheduler_type", "lr_decay_style", "lr_scheduler", "scheduler", "schedule.type"}},
      {"schedule.warmup_epochs", {"warmup_ratio", "lr_warmup_fraction"}},
      {"schedule.warmup_steps", {"lr_warmup_iters", "warmup_iters"}},
      {"schedule.decay_steps", {"lr_decay_iters"}},
      {"schedule.min_lr", {"min_learning_rate"}},
      {"checkpoint.every_steps", {"save_steps", "save_interval"}},
      {"checkpoint.keep", {"save_total_limit"}},
      {"output.dir", {"output_dir", "save_dir", "save"}},
  };
  return table;
}

std::size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

// Two slips are close, but in a very short name only one is.
std::optional<std::string> close_key(const std::string& name) {
  const std::size_t most_slips = leaf_of(name).size() < 4 ? 1 : 2;
  std::optional<std::pair<std::size_t, std::string>> best;
  for (const Key& key : config_keys()) {
    const std::size_t slips = edit_distance(name, key.name);
    if ((slips <= most_slips || leaf_of(name) == leaf_of(key.name)) && (!best || slips < best->first))
      best = {slips, key.name};
  }
  return best ? std::optional(best->second) : std::nullopt;
}

}  // namespace

std::optional<std::string> intended_key(const std::string& name) {
  std::string plain = lower_case(name);
  std::ranges::replace(plain, '-', '_');
  for (const auto& [key, names] : synonyms()) {
    for (const std::string_view other : names) {
      if (plain == other || plain.ends_with(fmt::format(".{}", other))) return std::string(key);
    }
  }
  return close_key(plain);
}

std::string unknown_key(const std::string& name) {
  const std::string start = "unknown key " + printable(name);
  if (const std::optional<std::string> key = intended_key(name))
    return fmt::format("{}; did you mean {}?", start, *key);
  std::vector<std::string> siblings;
  std::vector<std::string> top_level;
  for (const Key& key : config_keys()) {
    const std::string section = section_of(key.name);
    if (section == section_of(name) && section != key.name) siblings.push_back(leaf_of(key.name));
    if (top_level.empty() || top_level.back() != section) top_level.push_back(section);
  }
  return fmt::format("{}; {} has {}", start, siblings.empty() ? "a config" : section_of(name),
                     fmt::join(siblings.empty() ? top_level : siblings, ", "));
}

}  // namespace vit
