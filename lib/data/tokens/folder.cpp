#include "lib/data/tokens/folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "lib/base/error.hpp"
#include "lib/base/extent.hpp"
#include "lib/base/text.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/split_name.hpp"
#include "lib/data/tokens/token_file.hpp"
#include "lib/data/tokens/tokenizer.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Words = std::initializer_list<std::string_view>;

bool ends_in(std::string_view name, Words endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

// ---- Which files count

// What lies beside data, and is none. The indexes are those that Megatron caches.
bool is_side_file(const std::string& name) {
  return is_among(name.substr(0, name.find('.')), {"readme", "license", "dataset_info", "dataset_infos"}) ||
         is_among(name,
                  {"requirements.txt", "prepare.py", "meta.pkl", "training_args.bin", "thumbs.db", "desktop.ini"}) ||
         ends_in(name, {"~", ".bak", "_idx.npy", "_index.npy"}) || std::ranges::count(kTokenizerFiles, name) > 0;
}

bool holds_a_run_or_a_model(const fs::path& folder) {
  const auto has_any = [&](Words names) {
    return std::ranges::any_of(names, [&](std::string_view name) { return stamp_of(folder / name).has_value(); });
  };
  return has_any({kConfigFile, kModelFile}) && has_any({kMetricsFile, kRecordFile, "manifest.json", "model.safetensors",
                                                        "model.safetensors.index.json", "pytorch_model.bin"});
}

// `above` has the folders on the way here, since links may lead in a circle.
void add_files(const fs::path& top, const fs::path& inner, std::set<fs::path> above, std::set<std::string>& names) {
  if (!above.insert(fs::canonical(top / inner)).second) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(top / inner)) {
    fs::path name = entry.path().filename();
    if (name.native().starts_with('.') || is_among(name.native(), {"__MACOSX", "__pycache__", "lost+found"})) continue;
    std::error_code unreadable;  // a broken link is reported when it is opened
    if (entry.is_directory(unreadable)) {
      if (!holds_a_run_or_a_model(entry.path()) && name != kChatTemplates) add_files(top, inner / name, above, names);
    } else if (!is_side_file(lower_case(name))) {
      names.insert(inner / (name.extension() == ".idx" ? name.replace_extension(".bin") : name));
    }
  }
}

bool is_packed(const std::string& path) {
  return ends_in(lower_case(path), {".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip", ".tar"});
}

bool holds_tokens(const std::string& path) {
  return !is_text_file(is_packed(path) ? fs::path(path).stem().native() : path);
}

bool starts_as_json(const std::string& path) {
  std::string start = Extent::open(path).text({0, 256});
  std::erase_if(start,
                [](char byte) { return std::string_view(" \t\r\n\xEF\xBB\xBF").find(byte) != std::string::npos; });
  return start.starts_with("{\"") || start.starts_with("[{\"") || start.starts_with("[\"");
}

// Tokens take the place of the text beside them only if something says that they were made of it.
void require_made_of(const fs::path& folder, const std::set<std::string>& tokens, const std::set<std::string>& others) {
  const auto stem = [](const fs::path& name) {
    return name.filename().string().substr(0, name.filename().string().find('.'));
  };
  std::set<std::string> stems;
  for (const std::string& name : tokens) {
    fs::path path = folder / name;
    if (split_named(part_naming_split(name)) || stamp_of(path.replace_extension(".idx")) ||
        stamp_of(path.replace_filename(kTokenizerJson)))
      return;
    stems.insert(stem(name));
  }
  for (const std::string& name : others) {
    if (stems.contains(stem(name)) || ends_in(name, {".py", ".sh", ".ipynb", ".log", ".json", ".yaml", ".pkl"}))
      continue;
    throw InputError(fmt::format("{}: the data may be the tokens of {} or the text of {}. Give data.path only one kind",
                                 folder.string(), printable(*tokens.begin()), printable(name)));
  }
}

// Such arrays are saved beside input_ids, and are whole numbers too.
void require_tokens(const fs::path& path) {
  if (!has_word(path.filename(), {"mask", "masks", "label", "labels", "targets", "type", "position", "positions",
                                  "segment", "offsets", "lengths", "lens"}))
    return;
  throw InputError(path.string() +
                   ": its name says that these are not tokens. Give data.path only the files of tokens");
}

void require_readable(const std::string& path) {
  if (is_packed(path)) throw InputError(path + ": unpack this first, or give its text to tokenize_text.py");
  const bool is_named = ends_in(lower_case(path), {".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv"});
  if (!is_named && !(is_text_file(path) && starts_as_json(path))) return;
  throw InputError(path + ": records are not read as plain text; tokenize_text.py makes tokens of JSON and Parquet");
}

// ---- Their splits

// Beside files that say no split, a word such as "test" may be part of a title.
void require_clear_splits(const std::string& folder, const std::set<std::string>& files) {
  std::map<std::string, std::string> unnamed;  // a file for each list of words
  for (const std::string& file : files) {
    if (const SplitName name(part_naming_split(file)); name.splits.empty()) unnamed.emplace(name.other_words, file);
  }
  for (const std::string& file : files) {
    const std::string part = part_naming_split(file);
    const SplitName name(part);
    const auto refuse = [&](const std::string& cause) {
      throw InputError(fmt::format("{}: the name {} says {}. Sort the files into the folders train, val and test",
                                   folder, printable(part), cause));
    };
    if (name.splits.size() > 1) refuse("more than one split");
    if (name.splits.empty() || unnamed.empty()) continue;
    if (name.split() == DataSplit::train || (!name.other_words.empty() && !unnamed.contains(name.other_words)))
      refuse(fmt::format("a split, but {} says none", printable(unnamed.begin()->second)));
  }
}

std::set<std::string> files_in(const std::string& folder) try {
  std::set<std::string> names;
  add_files(folder, "", {}, names);
  if (names.contains("data_batch_1.bin"))
    throw InputError(folder + ": this holds CIFAR's images, and the model needs tokens");
  if (names.empty()) throw InputError(folder + ": there is no file of tokens or of text");
  std::set<std::string> tokens;
  std::ranges::copy_if(names, std::inserter(tokens, tokens.end()), holds_tokens);
  if (tokens.empty()) return names;
  std::erase_if(names, holds_tokens);
  require_made_of(folder, tokens, names);
  for (const std::string& name : tokens) require_tokens(fs::path(folder) / name);
  return tokens;
} catch (const fs::filesystem_error& error) {
  throw InputError(error.path1().string() + ": cannot read: " + error.code().message());
}

}  // namespace

Corpus find_corpus(const std::string& path) {
  fs::path top = path;
  std::set<std::string> names;
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  if (is_folder) {
    names = files_in(path);
  } else {
    if (!stamp_of(path) && stamp_of(path + ".bin")) top += ".bin";
    if (top.extension() == ".idx") top.replace_extension(".bin");
    names = {top.filename()};
    top = top.parent_path();
  }
  Corpus corpus{.folders = {top.empty() ? "." : top}, .is_text = !holds_tokens(*names.begin())};
  for (const std::string& name : names) {
    require_readable(top / name);
    corpus.files[top / name] = split_named(part_naming_split(name));
    for (fs::path inner = name; inner.has_parent_path();) corpus.folders.insert(top / (inner = inner.parent_path()));
  }
  if (is_folder) require_clear_splits(path, names);
  return corpus;
}

}  // namespace vit
