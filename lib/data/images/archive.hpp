#pragma once

#include <map>
#include <string>

#include "lib/base/extent.hpp"
#include "lib/comm/world.hpp"

namespace vit {

// Takes a member's name, without its folders.
using WantsMember = bool (*)(const std::string& name);

// The wanted members of a .tar.gz, .tar or .zip, by their paths in it. They are unpacked into a `shared_file`, so
// nothing is written to a disk. All ranks call this, those without an archive with an empty path, and throw together.
std::map<std::string, Extent> unpack(const std::string& path, WantsMember wants, const World& world);

}  // namespace vit
