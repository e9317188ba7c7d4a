// This file declares reads of a model file, from any thread.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

constexpr uint64_t kDiskBlock = 4096;  // direct reads need addresses, offsets and lengths aligned to this
constexpr uint64_t kChecksumBytes = 64 << 10;  // of a file, for each checksum

struct ReadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

uint64_t checksum(const uint8_t* data, uint64_t bytes);

bool can_queue_reads();  // or else ModelFile::read_rows reads one row after another

struct FileStamp {
    uint64_t inode, size;
    int64_t modified_ns, changed_ns;
    bool operator==(const FileStamp&) const = default;
};

// This remembers which parts of a file have matched their checksums under its present stamp.
class CheckedParts {
  public:
    bool has(const FileStamp& stamp, uint64_t first, uint64_t count);
    void add(const FileStamp& stamp, uint64_t first, uint64_t count);

  private:
    std::mutex mutex_;
    FileStamp stamp_ = {};
    std::vector<bool> parts_;
};

struct ModelFile {
    int descriptor;  // stays its opener's to close
    std::string path;
    FileStamp planned;
    std::string checksums_path;  // those of the planned file, as far as they have been recorded
    bool direct;
    bool forget;                  // drop what a buffered read leaves in the page cache
    int most_delay_microseconds;  // simulates a slow and uneven disk
    std::shared_ptr<CheckedParts> checked = std::make_shared<CheckedParts>();

    // Reads a range into the aligned `blocks`, which have room for the whole disk blocks around it: the bytes
    // start at `blocks + offset % kDiskBlock`. Throws unless they are those of the file that was planned.
    void read(uint64_t offset, uint64_t bytes, uint8_t* blocks) const;

    // Reads scattered rows of so many `bytes` into `out`, many at once, and throws likewise.
    void read_rows(std::span<const int64_t> offsets, uint64_t bytes, uint8_t* out) const;

  private:
    int read_unchecked(uint64_t offset, uint64_t bytes, uint8_t* blocks) const;  // returns errno, or 0
    bool read_checksums(uint64_t first, uint64_t count, uint64_t* sums) const;
    bool read_checked(uint64_t offset, uint64_t bytes, uint8_t* blocks, const uint64_t* sums) const;
    void require(int error) const;
};
