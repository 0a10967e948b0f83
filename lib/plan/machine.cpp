#include "lib/plan/machine.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <filesystem>
#include <map>

#include "kernels/cuda/backend.hpp"
#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/config/values.hpp"

namespace vit {
namespace {

using namespace values;

constexpr std::array kNames{"fp32", "tf32", "bf16", "fp16"};  // of the precisions

// The files of machines/, by name.
const std::map<std::string, std::string>& shipped() {
  static const std::map<std::string, std::string> files{
#include "shipped_machines.inc"
  };
  return files;
}

struct Text {
  static std::string parse(const Setting& setting) {
    if (setting.form != Setting::Form::scalar) refuse(setting, "a line of text");
    return setting.items[0];
  }
  static std::string show(const std::string& text) { return Path::show(text); }
};

// A figure is written with three digits, because no measurement is more accurate than that.
struct Figure : Real {
  static std::string show(double value) { return fmt::format("{}", std::stod(fmt::format("{:.3g}", value))); }
};

// Calls visit(key, field, type) for each key of the file. Those of `cpu` and `peak_gflops` may be left out.
template <class SomeMachine, class Visit>
void for_each_key(SomeMachine& machine, const Visit& visit) {
  constexpr Figure kRate{{.least = 1e-9, .most = 1e9}};
  constexpr Figure kDelay{{.least = 0, .most = 1e9}};
  constexpr Whole kSize{1, Index{1} << 20U};
  visit("description", machine.description, Text{});
  visit("device", machine.device, Choice<Device>{{{"cpu", Device::cpu}, {"cuda", Device::cuda}}});
  visit("ranks_per_host", machine.ranks_per_host, kSize);
  visit("memory_gib", machine.memory_gib, Figure{{.least = 1e-6, .most = 1e5}});
  visit("operation_us", machine.operation_us, kDelay);
  visit("memory_gb_per_second", machine.memory_gb_per_second, kRate);
  visit("dropout_giga_per_second", machine.dropout_giga_per_second, kRate);
  visit("product_gflops.sizes", machine.matmul_sizes, List<Whole>{.type = kSize, .distinct = true});
  const auto name = [](Precision precision) -> std::string { return kNames.at(static_cast<std::size_t>(precision)); };
  for (const Precision precision : kPrecisions) {
    visit("product_gflops." + name(precision), machine.at(precision).matmul_gflops,
          List<Figure>{kRate, machine.matmul_sizes.size()});
  }
  for (const Precision precision : kPrecisions)
    visit("attention_gflops." + name(precision), machine.at(precision).attention_gflops, kRate);
  for (const Precision precision : kPrecisions)
    visit("peak_gflops." + name(precision), machine.at(precision).peak_gflops, Optional<Figure>{kRate});
  visit("within_host.latency_us", machine.within_host.latency_us, kDelay);
  visit("within_host.gb_per_second", machine.within_host.gb_per_second, kRate);
  visit("between_hosts.latency_us", machine.between_hosts.latency_us, kDelay);
  visit("between_hosts.gb_per_second", machine.between_hosts.gb_per_second, kRate);
  if (machine.device != Device::cpu) return;
  visit("cpu.spare_core_gain", machine.cpu.spare_core_gain, Real{0, 1});
  visit("cpu.bf16_products", machine.cpu.bf16_on_onednn, Flag{});
  visit("cpu.always_packs", machine.cpu.all_on_onednn, Flag{});
}

Machine parse(std::vector<Setting> settings, const std::string& source) {
  Machine machine;
  std::vector<std::string> missing;
  for_each_key(machine, [&](const std::string& key, auto& field, const auto& type) {
    const auto setting = std::find_if(settings.begin(), settings.end(), [&](const Setting& s) { return s.key == key; });
    if (setting == settings.end()) {
      if (!key.starts_with("cpu.") && !key.starts_with("peak_gflops.")) missing.push_back(key);
      return;
    }
    try {
      field = type.parse(*setting);
    } catch (const BadValue& error) {
      throw InputError(fmt::format("{}: {} {}", setting->origin, key, error.what()));
    }
    settings.erase(setting);
  });
  if (!settings.empty()) {
    throw InputError(fmt::format("{}: this machine has no key {}{}", settings[0].origin, printable(settings[0].key),
                                 missing.empty() ? "" : ", and " + missing[0] + " is missing"));
  }
  if (!missing.empty())
    throw InputError(
        fmt::format("{}: {} is missing; `vit_train measure` writes a whole machine file", source, missing[0]));
  if (machine.matmul_sizes.empty() || !std::is_sorted(machine.matmul_sizes.begin(), machine.matmul_sizes.end()))
    throw InputError(source + ": product_gflops.sizes must list one size or more, in ascending order");
  return machine;
}

std::string default_name(Device device) {
  constexpr const char* kAnyGpu = "a100";
  if (device == Device::cpu) return "cpu";
  try {
    const std::string gpu = lower_case(select_gpu(0).name);
    if (gpu.find(" a100") != std::string::npos && gpu.find("40gb") != std::string::npos) return "a100_40gb";
    for (const auto& [name, text] : shipped()) {
      if (gpu.find(" " + name) != std::string::npos) return name;
    }
    return kAnyGpu;
  } catch (const std::runtime_error&) {
    return device == Device::cuda ? kAnyGpu : "cpu";
  }
}

}  // namespace

double Machine::matmul_flops(Precision precision, Index m, Index k, Index n) const {
  const auto inverse = [](Index size) { return 1 / static_cast<double>(size); };
  const double side = 3 / (inverse(m) + inverse(k) + inverse(n));
  const std::vector<double>& gflops = at(precision).matmul_gflops;
  const auto above = std::lower_bound(matmul_sizes.begin(), matmul_sizes.end(), side) - matmul_sizes.begin();
  if (above == 0) return 1e9 * gflops.front() * side * inverse(matmul_sizes.front());  // bound by memory
  if (above == std::ssize(gflops)) return 1e9 * gflops.back();
  // Between two sizes, the time per FLOP is linear in the number of elements per FLOP.
  const double low = inverse(matmul_sizes[above - 1]);
  const double way = (low - 1 / side) / (low - inverse(matmul_sizes[above]));
  return 1e9 / std::lerp(1 / gflops[above - 1], 1 / gflops[above], way);
}

double Machine::peak_flops(Precision precision) const {
  const std::vector<double>& gflops = at(precision).matmul_gflops;
  return 1e9 * at(precision).peak_gflops.value_or(*std::max_element(gflops.begin(), gflops.end()));
}

Machine Machine::with_ranks_per_host(int ranks) const {
  Machine machine = *this;
  machine.ranks_per_host = ranks;
  if (device != Device::cpu) return machine;
  const double share = static_cast<double>(ranks_per_host) / ranks;
  machine.memory_gib *= share;
  machine.between_hosts.gb_per_second *= share;
  machine.scale_rates(share < 1 ? share : speedup(ranks_per_host / ranks));
  return machine;
}

Machine Machine::for_job(int ranks) const {
  Machine machine = *this;
  if (device != Device::cpu || ranks >= ranks_per_host) return machine;
  machine.memory_gib *= static_cast<double>(ranks_per_host) / ranks;
  machine.scale_rates(speedup(ranks_per_host / ranks));
  return machine;
}

void Machine::scale_rates(double factor) {
  memory_gb_per_second *= factor;
  dropout_giga_per_second *= factor;
  for (Rates& some : rates) {
    for (double& gflops : some.matmul_gflops) gflops *= factor;
    some.attention_gflops *= factor;
    if (some.peak_gflops) *some.peak_gflops *= factor;
  }
}

std::string Machine::to_yaml() const {
  std::string text;
  std::string section;
  for_each_key(*this, [&](const std::string& key, const auto& field, const auto& type) {
    if (type.show(field) == "null") return;
    const std::size_t leaf = key.find('.') + 1;
    if (key.substr(0, leaf) != section) text += key.substr(0, leaf - 1) + ":\n";
    section = key.substr(0, leaf);
    text += fmt::format("{}{}: {}\n", leaf > 0 ? "  " : "", key.substr(leaf), type.show(field));
  });
  return text;
}

Machine find_machine(const Config& config) {
  const std::string name = config.parallel.machine ? *config.parallel.machine : default_name(config.device);
  if (shipped().contains(name)) return parse(read_settings(shipped().at(name), name), name);
  if (std::error_code error; !std::filesystem::exists(name, error)) {
    std::vector<std::string> names;
    for (const auto& [known, text] : shipped()) names.push_back(known);
    throw InputError(fmt::format("{}, which is neither a file nor one of {}", config.quote("parallel.machine"),
                                 fmt::join(names, ", ")));
  }
  return parse(read_config_file(name), name);
}

}  // namespace vit
