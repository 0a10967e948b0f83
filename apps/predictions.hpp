#pragma once

#include "lib/data/task.hpp"

namespace vit {

// What `predict` has found for its files, in each form that it writes.
class Predictions final : public Scorer {
 public:
  // Without names, the model has no classifier. Only JSON needs all logits to be kept.
  Predictions(const std::vector<std::string>& files, std::vector<std::string> names, Index top, bool sigmoid,
              bool keeps_logits)
      : files_(files),
        names_(std::move(names)),
        top_(std::min(top, std::ssize(names_))),
        sigmoid_(sigmoid),
        keeps_logits_(keeps_logits) {}

  void add(Index image, std::span<const float> logits) override;
  void add_embedding(std::span<const float> features) override;

  std::string text() const;
  std::string json(const std::string& model) const;
  std::string csv() const;
  std::string npy(Index width) const;  // the embeddings, as NumPy saves an array

 private:
  struct Guess {
    Index label;
    double score;
  };

  struct Row {
    std::vector<Guess> guesses;  // the best first
    std::vector<float> logits;
  };

  const std::vector<std::string>& files_;
  std::vector<std::string> names_;
  Index top_;
  bool sigmoid_;
  bool keeps_logits_;
  std::vector<Row> rows_;
  std::string embeddings_;
};

}  // namespace vit
