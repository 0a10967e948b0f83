#include "lib/data/split_name.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <functional>

#include "lib/base/text.hpp"

namespace vit {
namespace {

bool is_small_letter(char letter) { return letter >= 'a' && letter <= 'z'; }
bool is_capital(char letter) { return letter >= 'A' && letter <= 'Z'; }

std::optional<DataSplit> split_of_word(std::string_view word) {
  if (is_among(word, {"train", "training"})) return DataSplit::train;
  if (is_among(word, {"val", "valid", "validation", "dev", "eval", "evaluation"})) return DataSplit::val;
  if (is_among(word, {"test", "testing", "holdout", "heldout"})) return DataSplit::test;
  return std::nullopt;
}

bool says_nothing(std::string_view word) {
  return is_among(word, {"set",  "sets",   "data", "split", "list", "file",   "files", "image",  "images", "img",
                         "imgs", "photos", "pics", "ids",   "text", "tokens", "label", "labels", "public", "private",
                         "bin",  "npy",    "txt",  "md",    "csv",  "tsv",    "lst",   "json",   "jsonl"});
}

// Whether the letters are nothing but known words. If so, it adds their splits.
bool add_known_words(std::string_view letters, std::set<DataSplit>& splits) {
  constexpr std::size_t kMostLetters = 32;
  for (std::size_t size = letters.size(); size > 1 && size <= kMostLetters; --size) {
    const std::optional<DataSplit> split = split_of_word(letters.substr(0, size));
    if (!(split || says_nothing(letters.substr(0, size))) || !add_known_words(letters.substr(size), splits)) continue;
    if (split) splits.insert(*split);
    return true;
  }
  return letters.empty();
}

}  // namespace

SplitName::SplitName(const std::string& name) {
  std::string word;
  for (const char letter : name + '.') {
    const bool is_letter = is_small_letter(letter) || is_capital(letter);
    if (!word.empty() && (!is_letter || (is_capital(letter) && is_small_letter(word.back())))) {
      word = lower_case(word);
      if (word == "out" && (other_words.ends_with("held ") || other_words.ends_with("hold "))) {
        other_words.resize(other_words.size() - 5);
        word = "heldout";
      }
      if (!add_known_words(word, splits)) other_words += word + ' ';
      word.clear();
    }
    if (is_letter) word += letter;
  }
}

std::string part_naming_split(const std::string& path) {
  for (const std::filesystem::path& part : std::filesystem::path(path)) {
    if (!SplitName(part).splits.empty()) return part;
  }
  return std::filesystem::path(path).filename();
}

bool has_word(const std::string& name, std::initializer_list<std::string_view> words) {
  std::string own = " " + lower_case(name) + " ";
  std::ranges::replace_if(own, std::not_fn(is_small_letter), ' ');
  return std::ranges::any_of(words, [&](auto word) { return own.find(fmt::format(" {} ", word)) < own.size(); });
}

}  // namespace vit
