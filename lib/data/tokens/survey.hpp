// What rank 0 finds out about a corpus for all ranks, so that a large job lists it and reads each header only once.
#pragma once

#include "lib/data/listing.hpp"
#include "lib/data/tokens/token_file.hpp"

namespace vit {

struct Survey {
  std::vector<TokenFile> files;   // of every split, in the order of their paths
  std::vector<DataSplit> splits;  // of each file
  DataSplit scored = DataSplit::val;
  Index vocabulary = 0;  // that the data asks for, or 0 if the config's stands or only the tokens can tell
  std::string vocabulary_origin;
  Index end_token = -1;  // of a document, if the tokenizer has one
  FileTexts tokenizer;   // on rank 0 alone

  std::vector<TokenFile> files_of(DataSplit split) const;
};

// All ranks call this, and throw InputError together unless the data has the splits that are needed and fits the model.
Survey survey_corpus(const Config& config, const DataRequest& request, const World& world);

}  // namespace vit
