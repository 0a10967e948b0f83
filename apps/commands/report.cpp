#include <iostream>

#include "apps/command.hpp"
#include "lib/report/page.hpp"

namespace vit {
namespace {

class ReportCommand final : public Command {
 public:
  About about() const override {
    return {.name = "report", .summary = "Write one HTML page that shows and compares runs", .reads_config = false};
  }

  void declare(Options& options) override {
    options.files("RUN_DIR", runs_, "A run's output.dir, or a folder of them");
    options.path("-o,--output", "FILE", page_, "The page; by default report.html");
  }

  int run(const ConfigArguments& /*arguments*/, const World& world) const override {
    answer(world,
           [&](std::ostream& out) { out << report::write_page(runs_, page_.value_or("report.html"), std::cerr); });
    return 0;
  }

 private:
  std::vector<std::string> runs_;
  std::optional<std::string> page_;
};

}  // namespace

std::unique_ptr<Command> report_command() { return std::make_unique<ReportCommand>(); }

}  // namespace vit
