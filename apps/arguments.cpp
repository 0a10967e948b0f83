#include "apps/arguments.hpp"

#include <CLI/CLI.hpp>

#include "lib/config/keys.hpp"
#include "lib/config/suggestions.hpp"
#include "lib/config/values.hpp"
#include "lib/io/error.hpp"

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
3 saved and stopped on a signal. Stop mpirun with kill -USR1: Ctrl-C may kill its
ranks before they have saved. The same command continues from the last checkpoint.)";

// Read as the config's numbers are, where CLI11 would take 010 for octal.
void add_count(CLI::App& app, const std::string& name, std::optional<int>& count, const std::string& help,
               Index most = 1 << 20) {
  const auto read = [name, &count, most](const std::string& text) {
    try {
      count = static_cast<int>(values::Whole{1, most}.parse({.form = Setting::Form::scalar, .items = {text}}));
    } catch (const values::BadValue& error) {
      throw InputError(name + " " + error.what());
    }
  };
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function inside CLI11
  app.add_option_function<std::string>(name, read, help)->type_name("N");
}

void add_config_options(CLI::App& app, Arguments& arguments) {
  const auto once = [&](const std::string& file) {
    if (arguments.config) throw CLI::ValidationError("--config", "it is given twice");
    arguments.config = file;
  };
  const auto append = [&](const std::vector<std::string>& more) {
    arguments.overrides.insert(arguments.overrides.end(), more.begin(), more.end());
  };
  app.add_option_function<std::string>("--config", once, "A YAML config; every key has a default")->type_name("FILE");
  app.add_option_function<std::vector<std::string>>("--set", append, "Override one key; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void add_training_options(CLI::App& app, Arguments& arguments) {
  add_config_options(app, arguments);
  app.add_flag_callback(
      "--profile", [&] { arguments.profile = true; },
      "Show where a training step's time goes, and write a trace for Perfetto");
  app.add_flag_callback(
      "--overwrite", [&] { arguments.overwrite = true; }, "Remove the run that output.dir holds, and start a new one");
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

CLI::App& add_plan_conv(CLI::App& app, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand("plan-conv", "List the 16 ways to split one convolution, with their costs");
  ConvQuestion& conv = arguments.convolution;
  command.add_option("--input", conv.input, "Samples, channels and 1 to 3 sizes, such as 64x3x32x32")->required();
  command.add_option("--weight", conv.weight, "Channels out and in, and the kernel, such as 256x3x4x4")->required();
  command.add_option("--mesh", conv.mesh, "The sizes of two axes, such as 2x4")->required();
  command.add_option("--stride", conv.stride, "One size, or one for each dimension")->capture_default_str();
  command.add_option("--padding", conv.padding, "Likewise")->capture_default_str();
  command.add_flag("--bias", conv.bias, "The convolution has a bias");
  command.add_flag("--json", arguments.json, "Print JSON instead of a table");
  return command;
}

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) {
  Arguments arguments;
  CLI::App app(
      "Trains a Vision Transformer with 1D, 2D, 2.5D or 3D tensor parallelism, on the ranks that mpirun starts.",
      "vit_train");
  app.set_version_flag("--version", "vit_train " VIT_VERSION);
  add_training_options(app, arguments);
  CLI::App& train = *app.add_subcommand("train", "Train, or continue the run in output.dir; this is the default");
  add_training_options(train, arguments);

  CLI::App& describe = *app.add_subcommand("describe", "Show the mesh and each rank's shards, without launching ranks");
  add_config_options(describe, arguments);
  add_count(describe, "--ranks", arguments.ranks, "How many ranks; by default, the product of the config's degrees");
  add_count(describe, "--ranks-per-host", arguments.ranks_per_host, "Show which groups would cross hosts");
  describe.add_flag("--json", arguments.json, "Print JSON instead of tables");

  CLI::App& eval = *app.add_subcommand("eval", "Score a trained model on the test set, class by class");
  CLI::App& predict = *app.add_subcommand("predict", "Label JPEG and PNG images with a trained model");
  for (CLI::App* command : {&eval, &predict}) {
    add_config_options(*command, arguments);
    command
        ->add_option("--model", arguments.model,
                     "A run's or a model's folder; by default output.dir, or else model.init_from")
        ->type_name("FOLDER");
    command->add_flag("--json", arguments.json, "Print JSON instead of text");
  }
  predict.add_option("IMAGE", arguments.images, "The files")->required()->type_name("");
  add_count(predict, "--top", arguments.top, "How many labels for each image; by default 5");

  CLI::App& verify = *app.add_subcommand("verify", "Check on a few steps that this layout computes what one rank does");
  add_config_options(verify, arguments);
  const CLI::App& plan_conv = add_plan_conv(app, arguments);

  CLI::App& plan = *app.add_subcommand("plan", "Rank the layouts by predicted step time; --set fixes a parallel key");
  add_config_options(plan, arguments);
  add_count(plan, "--ranks", arguments.ranks, "How many ranks; by default, the product of the config's degrees");
  add_count(plan, "--ranks-per-host", arguments.ranks_per_host, "In place of the machine's number");
  add_count(plan, "--train-images", arguments.train_images, "How many images an epoch has, for its time",
            std::numeric_limits<int>::max());
  plan.add_flag("--json", arguments.json, "Print JSON instead of a table");

  CLI::App& measure = *app.add_subcommand("measure", "Time this machine, and print a file for parallel.machine");
  add_config_options(measure, arguments);

  CLI::App& report = *app.add_subcommand("report", "Write one HTML page that shows and compares runs");
  report.add_option("RUN_DIR", arguments.runs, "A run's output.dir, or a folder of them")->required()->type_name("");
  report.add_option("-o,--output", arguments.page, "The page; by default report.html")->type_name("FILE");
  const CLI::App& keys = *app.add_subcommand("keys", "Print each config key's default and type, as JSON");
  app.require_subcommand(0, 1);
  app.footer(kExamples);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    return {.command = Arguments::Command::print, .text = text.str()};
  } catch (const CLI::ExtrasError& error) {
    throw InputError(std::string(error.what()) + "; " + advice_on(app.remaining(true)));
  } catch (const CLI::ParseError& error) {
    throw InputError(std::string(error.what()) + "; see vit_train --help");
  }
  if ((arguments.profile || arguments.overwrite) && !app.get_subcommands().empty() && !train.parsed())
    throw InputError(std::string(arguments.profile ? "--profile" : "--overwrite") + " is for training only");
  if (describe.parsed()) arguments.command = Arguments::Command::describe;
  if (plan_conv.parsed()) arguments.command = Arguments::Command::plan_conv;
  if (eval.parsed()) arguments.command = Arguments::Command::eval;
  if (predict.parsed()) arguments.command = Arguments::Command::predict;
  if (verify.parsed()) arguments.command = Arguments::Command::verify;
  if (plan.parsed()) arguments.command = Arguments::Command::plan;
  if (measure.parsed()) arguments.command = Arguments::Command::measure;
  if ((report.parsed() || keys.parsed()) && (arguments.config || !arguments.overrides.empty()))
    throw InputError("report and keys take no --config or --set");
  if (report.parsed()) arguments.command = Arguments::Command::report;
  if (keys.parsed()) return {.command = Arguments::Command::print, .text = keys_as_json()};
  return arguments;
}

}  // namespace vit
