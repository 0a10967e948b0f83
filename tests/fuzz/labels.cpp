// Tables of labels. An input is tried in each form.
#include "lib/base/csv.hpp"
#include "lib/data/images/folder_tables.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {

std::vector<std::string> seeds() {
  return {"file_name,label\na.jpg,cat\n\"b/c.png\",\"say \"\"dog\"\"\"\n",
          "sep=;\r\nid;Class;x\r\na;1;\r\nb/c;2;\r\n;;\r\n",
          "a.jpg\tn01\t0\t0\n",
          "a.jpg 1.0\nb/c.png NA\n",
          "image,split,x,y\na,val,0,1\n",
          R"({"file_name": "a.jpg", "label": 3})"};
}

void try_input(const std::string& bytes) {
  static const test::TempFolder folder;
  std::size_t refusals = 0;
  for (const char* name : {"metadata.csv", "metadata.jsonl", "val_annotations.txt"}) {
    const std::string path = folder.write(name, bytes);
    std::vector<FolderImage> images{{"a.jpg"}, {"b/c.png"}, {"d/c.png"}};
    const std::string error = test::input_error(
        [&] { apply_tables({.path = folder.path(), .skip_broken_images = true}, "", {name}, images); });
    require(error == "(no error)" || error.starts_with(path), "a refusal names the file: " + error);
    refusals += error == "(no error)" ? 0 : 1;
  }
  const std::vector<CsvRow> rows = parse_csv("a," + csv_cell(bytes) + ",b", ',', "");
  require(rows.size() == 1 && rows[0].cells.size() == 3, "any text is written as one cell");
  if (refusals == 3) throw InputError("refused");
}

}  // namespace vit::fuzz
