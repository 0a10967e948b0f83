#include "lib/data/images/archive.hpp"

#include <archive.h>
#include <archive_entry.h>
#include <fmt/format.h>
#include <zlib.h>

#include <clocale>
#include <filesystem>
#include <set>
#include <vector>

#include "lib/base/checksum.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/data/shared_file.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

// CIFAR-10 unpacks to 176 MiB, which is 1.1 times its archive.
constexpr Index kLargestUnpacked = Index{8} << 30U;
constexpr Index kAlwaysAllowed = Index{256} << 20U;
constexpr Index kLargestRatio = 100;
constexpr Index kMostMembers = 1000;  // of those that are wanted
constexpr std::size_t kLongestPath = 4096;
constexpr unsigned kBlockBytes = 1U << 17U;

// The unpacked file has each member's path and bytes, then a table of these, and then their number.
struct Member {
  Range path;
  Range bytes;
};

// libarchive gives names in the thread's locale, and none at all for accents in the default one.
class Utf8Locale {
 public:
  Utf8Locale() = default;
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;
  ~Utf8Locale() { uselocale(before_); }

 private:
  static locale_t utf8() {
    static locale_t locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    return locale;
  }

  locale_t before_ = uselocale(utf8());  // which changes nothing if the system lacks it
};

// zlib inflates and libarchive reads the members, because libarchive's own gzip filter skips the checksum.
class Unpacker {
 public:
  explicit Unpacker(const Extent& packed)
      : packed_(packed),
        limit_(std::clamp(std::min(packed.size(), kLargestUnpacked) * kLargestRatio, kAlwaysAllowed, kLargestUnpacked)),
        stream_(gzopen(packed.name.c_str(), "rbe"), gzclose) {
    if (!stream_ || !archive_) packed_.refuse("cannot open");
    gzbuffer(stream_.get(), kBlockBytes);
    archive_read_support_format_tar(archive_.get());
    archive_read_support_format_zip_streamable(archive_.get());
  }

  void unpack(WantsMember wants, File& file) {
    const auto feed = [](archive* /*archive*/, void* self, const void** block) -> la_ssize_t {
      *block = static_cast<Unpacker*>(self)->inflated_.data();
      return static_cast<Unpacker*>(self)->inflate();
    };
    if (archive_read_open(archive_.get(), this, nullptr, feed, nullptr) < ARCHIVE_WARN) refuse_format();

    Index end = 0;
    const auto put = [&](std::string_view bytes) {
      file.append(bytes);
      end += std::ssize(bytes);
      return Range{end - std::ssize(bytes), end};
    };
    std::vector<Member> members;
    while (archive_entry* entry = next_entry()) {
      const bool wanted = archive_entry_filetype(entry) != AE_IFDIR && wants(fs::path(member_).filename());
      if (wanted) admit(entry);
      const Range path = put(wanted ? member_ : "");
      for (std::string_view block; !(block = next_block()).empty();) put(wanted ? block : "");
      if (wanted) members.push_back({path, {path.end, end}});
    }
    while (inflate() > 0) {  // the checksum comes last
    }
    check_stream();

    const Index count = std::ssize(members);
    put({reinterpret_cast<const char*>(members.data()), members.size() * sizeof(Member)});
    put({reinterpret_cast<const char*>(&count), sizeof count});
  }

 private:
  // libarchive calls this, so it must not throw.
  int inflate() {
    const int got = gzread(stream_.get(), inflated_.data(), kBlockBytes);
    inflated_bytes_ += std::max(got, 0);
    return inflated_bytes_ > limit_ ? -1 : got;
  }

  [[noreturn]] void refuse_size() const {
    packed_.refuse(fmt::format("it unpacks to more than {}, the limit for an archive of {}; unpack it yourself",
                               format_bytes(limit_), format_bytes(packed_.size())));
  }

  [[noreturn]] void refuse_damage(const std::string& damage) const {
    packed_.refuse(fmt::format("the archive is {}{}; download it again", damage,
                               member_.empty() ? "" : ", in or after " + printable(member_)));
  }

  void check_stream() const {
    if (inflated_bytes_ > limit_) refuse_size();
    int status = Z_OK;
    gzerror(stream_.get(), &status);
    if (status == Z_BUF_ERROR) refuse_damage("cut short");
    if (status == Z_DATA_ERROR) refuse_damage("damaged (its gzip stream or checksum is wrong)");
    if (status != Z_OK) packed_.refuse("cannot read");
  }

  [[noreturn]] void refuse_failure() const {
    check_stream();
    const char* words = archive_error_string(archive_.get());
    refuse_damage(words == nullptr ? "damaged" : fmt::format("damaged or cut short ({})", printable(words)));
  }

  [[noreturn]] void refuse_format() const {
    check_stream();
    const std::string kind = packed_.size() == 0 ? "an empty file" : recognise(packed_.text({0, 512}));
    packed_.refuse("this is not a .tar.gz, .tar or .zip archive" + (kind.empty() ? "" : " but " + kind));
  }

  archive_entry* next_entry() {
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(archive_.get(), &entry);
    if (status == ARCHIVE_EOF) return nullptr;
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) refuse_failure();
    const char* path = archive_entry_pathname(entry);
    member_ = path == nullptr ? "" : path;
    if (member_.size() > kLongestPath)
      packed_.refuse(fmt::format("a member's path is over the limit of {} bytes", kLongestPath));
    member_ = fs::path(member_).lexically_normal().relative_path();
    if (archive_entry_size(entry) > limit_ - member_bytes_) refuse_size();
    return entry;
  }

  // A zip need not state a member's size, or may understate it, so the bytes are counted too.
  std::string_view next_block() {
    const la_ssize_t got = archive_read_data(archive_.get(), block_.data(), block_.size());
    if (got < 0) refuse_failure();
    member_bytes_ += got;
    if (member_bytes_ > limit_) refuse_size();
    return {block_.data(), static_cast<std::size_t>(got)};
  }

  void admit(archive_entry* entry) {
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry) != nullptr)
      packed_.refuse(printable(member_) + " is a link, not a file; unpack the archive yourself");
    if (!admitted_.insert(member_).second) packed_.refuse("it holds " + printable(member_) + " twice");
    if (std::ssize(admitted_) > kMostMembers)
      packed_.refuse(fmt::format("it is over the limit of {} data files", format_count(kMostMembers)));
  }

  const Extent& packed_;
  Index limit_;
  Utf8Locale locale_;
  std::vector<char> inflated_ = std::vector<char>(kBlockBytes);
  std::vector<char> block_ = std::vector<char>(kBlockBytes);
  std::unique_ptr<gzFile_s, int (*)(gzFile)> stream_;  // passes a file that is not gzip through
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
  Index inflated_bytes_ = 0;
  Index member_bytes_ = 0;
  std::string member_;
  std::set<std::string> admitted_;
};

}  // namespace

std::map<std::string, Extent> unpack(const std::string& path, WantsMember wants, const World& world) {
  const auto file = shared_file(world, static_cast<Index>(checksum(path)), [&](File& empty) {
    if (path.empty()) return;
    const Extent packed = Extent::open(path);
    Unpacker(packed).unpack(wants, empty);
  });
  if (path.empty()) return {};
  const Extent whole{file, {0, file->size()}, path};

  Index count = 0;
  const Index table_end = whole.size() - Index{sizeof count};
  whole.read(table_end, &count, sizeof count);
  std::vector<Member> members(count);
  const Index table_bytes = count * Index{sizeof(Member)};
  whole.read(table_end - table_bytes, members.data(), table_bytes);

  std::map<std::string, Extent> extents;
  for (const Member& member : members) {
    const std::string name = whole.text(member.path);
    extents[name] = {file, member.bytes, path + ":" + printable(name)};
  }
  return extents;
}

}  // namespace vit
