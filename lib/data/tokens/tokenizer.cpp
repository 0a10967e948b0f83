#include "lib/data/tokens/tokenizer.hpp"

#include <fmt/format.h>

#include <bit>
#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr Index kLargestFile = Index{1} << 28U;
constexpr const char* kSettings = "tokenizer_config.json";
constexpr const char* kSentencePiece = "tokenizer.model";
constexpr std::string_view kSpaceMark = "\u2581";
constexpr const char* kPlainClass = "PreTrainedTokenizerFast";  // which runs tokenizer.json as it is

// It is empty if there is no such file.
Json parse(const FileTexts& files, const std::string& name, const std::string& folder) {
  return files.contains(name) ? parse_json_object(files.at(name), fs::path(folder) / name) : Json::object();
}

// Null where there is no such member.
const Json& member(const Json& object, const std::string& key) {
  static const Json none;
  return object.contains(key) ? object[key] : none;
}

// GPT-2's spelling of bytes: a visible character of Latin-1 stands for itself, and the others take U+0100 onwards.
Json byte_vocabulary() {
  Json vocabulary;
  for (unsigned byte = 0, spare = 0x100; byte < 0x100; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const unsigned code = visible ? byte : spare++;
    const std::string two_bytes{static_cast<char>(0xC0U | code >> 6U), static_cast<char>(0x80U | (code & 0x3FU))};
    vocabulary[code < 0x80 ? std::string(1, static_cast<char>(code)) : two_bytes] = byte;
  }
  return vocabulary;
}

}  // namespace

Tokenizer::Tokenizer(FileTexts files, std::string origin) : files_(std::move(files)), origin_(std::move(origin)) {
  const auto add = [&](const Json& id, const Json& text) {
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() >= std::uint64_t{kLargestVocabulary} || !text.is_string())
      throw InputError(fmt::format("{}: a token needs a text, and a number below {}", origin_, kLargestVocabulary));
    return tokens_.insert_or_assign(id.get<Index>(), text.get<std::string>()).first->first;
  };
  if (!files_.contains(kTokenizerJson)) {
    const Json vocabulary = parse(files_, "vocab.json", origin_);
    for (const auto& token : vocabulary.items()) add(token.value(), token.key());
    const Json added = tokens_.empty() ? Json() : parse(files_, "added_tokens.json", origin_);
    for (const auto& token : added.items()) added_.insert(add(token.value(), token.key()));
    return;
  }
  const Json json = parse(files_, kTokenizerJson, origin_);
  const std::string decoder = member(json, "decoder").dump();
  spells_bytes_ = decoder.find("ByteLevel") != std::string::npos;
  marks_spaces_ = decoder.find(kSpaceMark) != std::string::npos;
  const Json& vocabulary = member(member(json, "model"), "vocab");
  if (!vocabulary.is_structured() || vocabulary.empty())
    throw InputError(origin_ + ": the tokenizer has no model.vocab");
  for (const auto& token : vocabulary.items()) {
    const Json& entry = token.value();
    if (vocabulary.is_object()) add(entry, token.key());
    if (vocabulary.is_array()) add(tokens_.size(), entry.is_array() && !entry.empty() ? entry[0] : entry);  // Unigram
  }
  for (const Json& token : member(json, "added_tokens"))
    added_.insert(add(member(token, "id"), member(token, "content")));
}

Tokenizer Tokenizer::read(const std::string& path) {
  std::error_code ignored;
  const bool is_file = fs::is_regular_file(path, ignored);
  if (is_file && fs::path(path).filename() != kTokenizerJson)
    return {{{kTokenizerJson, read_text(path, kLargestFile)}}, path};
  const fs::path folder = is_file ? fs::path(path).replace_filename(".").lexically_normal() : fs::path(path);
  std::vector<std::string> names(kTokenizerFiles.begin(), kTokenizerFiles.end());
  for (const fs::directory_entry& entry : fs::directory_iterator(folder / kChatTemplates, ignored)) {
    if (entry.path().extension() == ".jinja") names.push_back(kChatTemplates / entry.path().filename());
  }
  FileTexts files;
  for (const std::string& name : names) {
    if (stamp_of(folder / name)) files[name] = read_text(folder / name, kLargestFile);
  }
  if (!files.contains(kTokenizerJson) && !files.contains("vocab.json") && !files.contains(kSentencePiece)) return {};
  return {std::move(files), folder};
}

Tokenizer Tokenizer::named_by(const Config& config) {
  if (!config.data.tokenizer) return {};
  const fs::path path = *config.data.tokenizer;
  Tokenizer found = read(stamp_of(path / kModelFolder) ? path / kModelFolder : path);
  if (found.exists()) return found;
  throw InputError(fmt::format("{}, which is no tokenizer.json and no folder with one. `hf download` fetches a model's",
                               config.quote("data.tokenizer")));
}

Tokenizer Tokenizer::without_data(const Config& config, const std::string& folder) {
  Tokenizer named = named_by(config);
  if (named.size() > config.model.vocab_size.value_or(kLargestVocabulary)) {
    throw InputError(fmt::format("{}, which has {} tokens, but {}", config.quote("data.tokenizer"), named.size(),
                                 config.quote("model.vocab_size")));
  }
  named.pin(std::nullopt);
  return named.joined_with(folder.empty() ? Tokenizer() : read(folder));
}

Tokenizer Tokenizer::of_bytes() {
  const Json bytes{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json tokenizer{{"version", "1.0"},
                       {"added_tokens", Json::array()},
                       {"pre_tokenizer", bytes},
                       {"decoder", bytes},
                       {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}};
  const Json settings{{"tokenizer_class", kPlainClass},
                      {"clean_up_tokenization_spaces", false},
                      {"model_input_names", Json::array({"input_ids", "attention_mask"})}};
  return {{{kTokenizerJson, tokenizer.dump(2) + "\n"}, {kSettings, settings.dump(2) + "\n"}}, "bytes"};
}

bool Tokenizer::gives_bytes() const {
  std::map<Index, std::string> trained = tokens_;
  for (const Index id : added_) trained.erase(id);
  return trained == of_bytes().tokens_;
}

std::string Tokenizer::special_text(const std::string& role) const {
  for (const char* name : {kSettings, "special_tokens_map.json"}) {
    const Json token = member(parse(files_, name, origin_), role);
    const Json& text = token.is_object() ? member(token, "content") : token;
    if (text.is_string()) return text;
  }
  return "";
}

std::optional<Index> Tokenizer::special_token(const std::string& role) const {
  const std::string wanted = special_text(role);
  for (auto token = tokens_.rbegin(); token != tokens_.rend() && !wanted.empty(); ++token) {
    if (token->second == wanted) return token->first;
  }
  return std::nullopt;
}

std::string Tokenizer::decode(std::span<const std::int32_t> tokens) const {
  static const Json bytes = byte_vocabulary();
  std::string text;
  for (const Index token : tokens) {
    const std::string piece = tokens_.contains(token) ? tokens_.at(token) : fmt::format("<{}>", token);
    if (!spells_bytes_ && !marks_spaces_) {
      text += (text.empty() ? "" : " ") + piece;
    } else if (unsigned byte = 0; marks_spaces_ && piece.size() == 6 && piece.starts_with("<0x") &&
                                  std::from_chars(&piece[3], &piece[5], byte, 16).ec == std::errc()) {
      text += static_cast<char>(byte);
    } else {
      for (std::size_t at = 0, size = 0; at < piece.size(); at += size) {
        size = std::max(1, std::countl_one(static_cast<unsigned char>(piece[at])));
        const std::string letter = piece.substr(at, size);
        const bool is_byte = spells_bytes_ && !added_.contains(token) && bytes.contains(letter);
        text += is_byte                                 ? std::string(1, bytes[letter].get<char>())
                : marks_spaces_ && letter == kSpaceMark ? " "
                                                        : letter;
      }
    }
  }
  return text;
}

void Tokenizer::pin(std::optional<Index> last_token) {
  if (tokens_.empty()) return;
  const Json before = parse(files_, kSettings, origin_);
  Json settings = before;
  if (!member(settings, "tokenizer_class").is_string())
    settings["tokenizer_class"] = files_.contains(kTokenizerJson) ? kPlainClass : "GPT2Tokenizer";
  // GPT-2's published files name its end token only in config.json.
  const std::string model = fs::path(origin_) / kModelFile;
  const Json named =
      stamp_of(model) ? member(parse_json_object(read_text(model, kLargestFile), model), "eos_token_id") : Json();
  const Index end = named.is_number_integer() ? named.get<Index>() : last_token.value_or(-1);
  if (special_text("eos_token").empty() && (named.is_number_integer() ? tokens_.contains(end) : added_.contains(end)))
    settings["eos_token"] = tokens_.at(end);
  if (settings != before) files_[kSettings] = settings.dump(2) + "\n";
}

std::optional<Index> Tokenizer::first_conflict_with(const Tokenizer& other) const {
  if (other.tokens_.empty() && other.files_.contains(kSentencePiece)) {  // which has its tokens' texts, in their order
    for (std::size_t at = 0; const auto& [id, text] : tokens_) {
      if (!added_.contains(id)) at = other.files_.at(kSentencePiece).find(text, at);
      if (at == std::string::npos) return id;
    }
  }
  std::set<std::string_view> known;
  for (const auto& token : other.tokens_) known.insert(token.second);
  for (const auto& [id, text] : tokens_) {
    const bool has_it = other.tokens_.contains(id);
    const std::string others = has_it ? other.tokens_.at(id) : "";
    const bool is_spare = others.find("reserved") != std::string::npos || others.find("unused") != std::string::npos;
    const bool is_free = !has_it || (is_spare && other.added_.contains(id));
    if (others != text && (!is_free || known.contains(text))) return id;
  }
  return std::nullopt;
}

Tokenizer Tokenizer::joined_with(const Tokenizer& other) const {
  if (!exists() || !other.exists()) return exists() ? *this : other;
  if (const std::optional<Index> id = first_conflict_with(other)) {
    throw InputError(
        fmt::format("the tokenizers of {0} and {1} number their tokens differently: only in the first is {2} \"{3}\". "
                    "Make the data "
                    "again with tokenize_text.py --tokenizer {1}",
                    origin_, other.origin_, *id, printable(tokens_.at(*id))));
  }

  // The one with more tokens, with the data's end token, and with the model's settings and templates that it lacks.
  Tokenizer joined = other.size() > size() ? other : *this;
  const Json before = parse(joined.files_, kSettings, joined.origin_);
  const Json others = parse(other.files_, kSettings, other.origin_);
  Json settings = before;
  for (const char* key : {"bos_token", "eos_token", "pad_token", "chat_template"}) {
    if (member(settings, key).is_null() && !member(others, key).is_null()) settings[key] = others[key];
  }
  if (const std::string end = special_text("eos_token"); !end.empty() && end != joined.special_text("eos_token"))
    settings["eos_token"] = end;
  if (settings != before) joined.files_[kSettings] = settings.dump(2) + "\n";
  for (const auto& file : other.files_) {
    if (file.first.ends_with(".jinja") && !before.contains("chat_template")) joined.files_.insert(file);
  }
  return joined;
}

}  // namespace vit
