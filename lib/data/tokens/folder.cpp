#include "lib/data/tokens/folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/data/tokens/token_file.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHowToTokenize = "scripts/tokenize_text.py makes token files from .jsonl and .txt";

enum class NamedSplit : std::uint8_t { unnamed, train, validation, test };

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// A word is a run of letters, so "fineweb_train_01" names a split and "constraints" does not.
std::set<NamedSplit> splits_named(const std::string& name) {
  std::set<NamedSplit> splits;
  std::string word;
  for (const char letter : lower_case(name) + '.') {
    if (letter >= 'a' && letter <= 'z') {
      word += letter;
      continue;
    }
    if (is_among(word, {"train", "training"})) splits.insert(NamedSplit::train);
    if (is_among(word, {"val", "valid", "validation", "dev", "eval"})) splits.insert(NamedSplit::validation);
    if (is_among(word, {"test", "testing"})) splits.insert(NamedSplit::test);
    word.clear();
  }
  return splits;
}

// The files that hold tokens and those that hold text, as paths from the top folder.
struct FoundFiles {
  std::set<std::string> tokens;
  std::set<std::string> texts;

  void add_file(fs::path name) {
    const std::string lower = lower_case(name.filename());
    if (lower.ends_with(".idx")) name.replace_extension(".bin");  // which is reported if it is missing
    if (lower.ends_with(".idx") || lower.ends_with(".bin")) tokens.insert(name);
    if (is_text_file(lower) && !is_among(lower, {"merges.txt", "readme.txt", "license.txt", "requirements.txt"}))
      texts.insert(name);
  }

  // Of the top folder's folders, it enters those that are named for a split.
  void add_folder(const fs::path& top, const fs::path& inner) {
    std::error_code error;
    for (fs::directory_iterator entry(top / inner, error), end; !error && entry != end; entry.increment(error)) {
      const std::string name = entry->path().filename();
      if (name.starts_with('.')) continue;
      std::error_code unreadable;  // a broken link is reported when it is opened
      if (!entry->is_directory(unreadable)) {
        add_file(inner / name);
      } else if (inner.empty() && !splits_named(name).empty()) {
        add_folder(top, name);
      }
    }
    if (error) throw InputError((top / inner).string() + ": cannot read: " + error.message());
  }
};

SplitPaths find_in_folder(const fs::path& folder) {
  const auto refuse = [&](const std::string& cause) { throw InputError(folder.string() + ": " + cause); };
  FoundFiles listing;
  listing.add_folder(folder, "");
  if (listing.tokens.contains("data_batch_1.bin")) refuse("this holds CIFAR's images, and the model needs tokens");
  const std::set<std::string>& names = listing.tokens.empty() ? listing.texts : listing.tokens;
  if (names.empty()) refuse(fmt::format("there is no .bin file of tokens and no .txt file; {}", kHowToTokenize));

  std::map<NamedSplit, std::vector<std::string>> paths;
  for (const std::string& name : names) {
    const std::set<NamedSplit> splits = splits_named(name.substr(0, name.find('/')));
    if (splits.size() > 1) refuse(fmt::format("the name of {} says more than one split; rename it", printable(name)));
    paths[splits.empty() ? NamedSplit::unnamed : *splits.begin()].push_back(folder / name);
  }
  if (paths.contains(NamedSplit::train) && paths.contains(NamedSplit::unnamed)) {
    const auto first = [&](NamedSplit split) { return printable(fs::path(paths[split][0]).filename().string()); };
    refuse(fmt::format("{} is to train on, but the name of {} says no split; put train or val in it, or move it away",
                       first(NamedSplit::train), first(NamedSplit::unnamed)));
  }
  const NamedSplit train = paths.contains(NamedSplit::train) ? NamedSplit::train : NamedSplit::unnamed;
  const NamedSplit test = paths.contains(NamedSplit::validation) ? NamedSplit::validation : NamedSplit::test;
  return {folder, paths[train], paths[test]};
}

}  // namespace

bool SplitPaths::is_text() const { return is_text_file(train.empty() ? test[0] : train[0]); }

SplitPaths find_token_files(const std::string& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return find_in_folder(path);
  fs::path file = !stamp_of(path) && stamp_of(path + ".bin") ? path + ".bin" : path;
  if (file.extension() == ".idx") file.replace_extension(".bin");
  File::open(file);  // says why it cannot be read
  if (!is_text_file(file) && lower_case(file.extension()) != ".bin")
    throw InputError(
        fmt::format("{}: a file of tokens ends in .bin, and one of text in .txt; {}", path, kHowToTokenize));
  return {file.parent_path(), {file}, {}};
}

bool names_a_test_split(const std::string& name) {
  const std::set<NamedSplit> splits = splits_named(name);
  return !splits.empty() && !splits.contains(NamedSplit::train);
}

}  // namespace vit
