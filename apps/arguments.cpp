#include "apps/arguments.hpp"

#include <CLI/CLI.hpp>

#include "lib/base/error.hpp"
#include "lib/config/suggestions.hpp"
#include "lib/config/values.hpp"
#include "lib/models/registry.hpp"

namespace vit {
namespace {

constexpr const char* kExamples = R"(Examples:
  A first run, with no download:
    vit_train --set data.source=generated --set train.epochs=1
  CIFAR-10 in 3D on 8 ranks (add --oversubscribe on fewer than 8 cores):
    mpirun -np 8 vit_train --config configs/3d.yaml
  The same job in 2D, with two data-parallel replicas:
    mpirun -np 8 vit_train --config configs/3d.yaml --set parallel.tp_mode=2d \
      --set parallel.tp_size=4 --set output.dir=runs/2d-dp2
  What each of 64 ranks would hold:
    vit_train describe --config configs/3d.yaml --ranks 64 --ranks-per-host 8
  The fastest layouts on 64 H100 GPUs:
    vit_train plan --config configs/3d.yaml --ranks 64 --set parallel.machine=h100
  The test set's accuracy for each class, and then two pictures' labels:
    vit_train eval --model runs/3d
    vit_train predict --model runs/3d cat.jpg ship.png
  Proof that a layout computes what one rank computes:
    mpirun -np 8 vit_train verify --config configs/3d.yaml
  Two runs side by side, in report.html:
    vit_train report runs/3d runs/2d-dp2

docs/config.md lists the config keys.
Exit status: 0 done; 2 bad arguments, config or data; 1 a failure while running;
3 saved and stopped on a signal. Stop a large job with kill -USR1: after Ctrl-C,
mpirun leaves one second to save. The same command continues from the last checkpoint.)";

class CliOptions final : public Options {
 public:
  explicit CliOptions(CLI::App& app) : app_(app) {}

  void flag(const std::string& name, bool& value, const std::string& help) override {
    app_.add_flag_function(
        name, [&value](std::int64_t count) { value = count > 0; }, help);
  }

  // Read as the config's numbers are, where CLI11 would take 010 for octal.
  void count(const std::string& name, std::optional<int>& value, const std::string& help, Index most) override {
    const auto read = [name, &value, most](const std::string& text) {
      try {
        value = static_cast<int>(values::Whole{1, most}.parse({.form = Setting::Form::scalar, .items = {text}}));
      } catch (const values::BadValue& error) {
        throw InputError(name + " " + error.what());
      }
    };
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function inside CLI11
    app_.add_option_function<std::string>(name, read, help)->type_name("N");
  }

  void path(const std::string& name, const std::string& kind, std::optional<std::string>& value,
            const std::string& help) override {
    app_.add_option(name, value, help)->type_name(kind);
  }

  void text(const std::string& name, std::string& value, const std::string& help) override {
    app_.add_option(name, value, help)->required(value.empty())->capture_default_str();
  }

  void files(const std::string& name, std::vector<std::string>& values, const std::string& help) override {
    app_.add_option(name, values, help)->required()->type_name("");
  }

 private:
  CLI::App& app_;
};

void add_config_options(CLI::App& app, ConfigArguments& arguments) {
  const auto once = [&](const std::string& file) {
    if (arguments.file) throw CLI::ValidationError("--config", "it is given twice");
    arguments.file = file;
  };
  const auto append = [&](const std::vector<std::string>& more) {
    arguments.overrides.insert(arguments.overrides.end(), more.begin(), more.end());
  };
  app.add_option_function<std::string>("--config", once, "A YAML config; every key has a default")->type_name("FILE");
  app.add_option_function<std::vector<std::string>>("--set", append, "Override one key; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void declare(Command& command, CLI::App& app, ConfigArguments& config) {
  if (command.about().reads_config) add_config_options(app, config);
  CliOptions options(app);
  command.declare(options);
}

// For the first of these words that is written as other trainers take a key: --lr 0.01, --lr=0.01 or lr=0.01.
std::string advice_on(const std::vector<std::string>& words) {
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::size_t equals = word->find('=');
    const std::size_t dashes = word->starts_with("--") ? 2 : 0;
    if (dashes == 0 && equals == std::string::npos) continue;
    const std::optional<std::string> key = intended_key(word->substr(0, equals).substr(dashes));
    if (!key) continue;
    std::string value = word + 1 == words.end() || word[1].starts_with("--") ? "VALUE" : word[1];
    if (equals != std::string::npos) value = word->substr(equals + 1);
    return "config keys are given with --set, as in --set " + *key + "=" + value;
  }
  return "see vit_train --help";
}

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) {
  all_models();  // which `model.type` may name
  Arguments arguments;
  CLI::App app(
      "Trains an image or language model with 1D, 2D, 2.5D or 3D tensor parallelism, on the ranks that mpirun "
      "starts.",
      "vit_train");
  app.set_version_flag("--version", "vit_train " VIT_VERSION);
  std::array commands{train_command(),   describe_command(), eval_command(),      predict_command(),
                      export_command(),  verify_command(),   plan_conv_command(), plan_command(),
                      measure_command(), report_command(),   keys_command()};
  declare(*commands.front(), app, arguments.config);  // training needs no command's name
  for (const auto& command : commands)
    declare(*command, *app.add_subcommand(command->about().name, command->about().summary), arguments.config);
  app.require_subcommand(0, 1);
  app.footer(kExamples);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    return {.text = text.str()};
  } catch (const CLI::ExtrasError& error) {
    throw InputError(std::string(error.what()) + "; " + advice_on(app.remaining(true)));
  } catch (const CLI::ParseError& error) {
    throw InputError(std::string(error.what()) + "; see vit_train --help");
  }
  const auto named =
      std::ranges::find_if(commands, [&](const auto& one) { return app.got_subcommand(one->about().name); });
  const bool trains = named == commands.end() || named == commands.begin();
  arguments.command = std::move(trains ? commands.front() : *named);
  for (const char* flag : {"--profile", "--overwrite", "--change-lr"}) {
    if (!trains && app.count(flag) > 0) throw InputError(std::string(flag) + " is for training only");
  }
  const bool gives_config = arguments.config.file || !arguments.config.overrides.empty();
  if (gives_config && (app.got_subcommand("report") || app.got_subcommand("keys")))
    throw InputError("report and keys take no --config or --set");
  return arguments;
}

}  // namespace vit
