#include "paging/model_file.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <functional>
#include <random>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

namespace {

using namespace std::chrono_literals;

// `cp` empties a file before it fills it. A read waits for a writer, but not so long as to seem hung.
constexpr auto kWriterPause = 500ms;
constexpr int kMostWriterPauses = 90;
constexpr auto kSettling = 2s;  // file systems' clocks are coarse, so a younger stamp may hide a later write

// A DiskQueue gives the disk many direct reads at once, without a thread for each.
class DiskQueue {
  public:
    static constexpr size_t kDepth = 64;

    DiskQueue() { syscall(SYS_io_setup, kDepth, &context_); }
    DiskQueue(const DiskQueue&) = delete;
    ~DiskQueue() { syscall(SYS_io_destroy, context_); }

    bool is_open() const { return context_; }

    // Returns whether each read was whole. None is still running then.
    bool read_all(std::span<iocb> reads) {
        iocb* pointers[kDepth];
        std::ranges::transform(reads, pointers, [](iocb& read) { return &read; });
        long running = syscall(SYS_io_submit, context_, reads.size(), pointers);
        size_t whole = 0;
        for (io_event ended[kDepth]; running > 0;) {
            const long count = syscall(SYS_io_getevents, context_, running, running, ended, nullptr);
            if (count < 0 && errno != EINTR) std::abort();  // the disk may yet write to the buffers
            for (long i = 0; i < count; ++i, --running)
                whole += ended[i].res == int64_t(reinterpret_cast<iocb*>(ended[i].obj)->aio_nbytes);
        }
        return whole == reads.size();
    }

  private:
    aio_context_t context_ = 0;
};

struct alignas(kDiskBlock) DiskBlock {
    uint8_t data[kDiskBlock];
};

struct alignas(kDiskBlock) CheckedBytes {
    uint8_t data[4 * kChecksumBytes];
};

FileStamp stamp_of(int descriptor) {
    struct stat now = {};
    fstat(descriptor, &now);
    const auto nanoseconds = [](timespec time) { return time.tv_sec * 1'000'000'000LL + time.tv_nsec; };
    return {now.st_ino, uint64_t(now.st_size), nanoseconds(now.st_mtim), nanoseconds(now.st_ctim)};
}

uint64_t align_down(uint64_t position) { return position / kDiskBlock * kDiskBlock; }

}  // namespace

uint64_t checksum(const uint8_t* data, uint64_t bytes) {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(data), bytes});
}

bool can_queue_reads() { return DiskQueue().is_open(); }

bool CheckedParts::has(const FileStamp& stamp, uint64_t first, uint64_t count) {
    const std::lock_guard lock(mutex_);
    if (stamp != stamp_ || first + count > parts_.size()) return false;
    return std::all_of(parts_.begin() + first, parts_.begin() + first + count, std::identity());
}

void CheckedParts::add(const FileStamp& stamp, uint64_t first, uint64_t count) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    if (now - std::chrono::nanoseconds(stamp.changed_ns) < kSettling) return;
    const std::lock_guard lock(mutex_);
    if (stamp != stamp_) parts_.clear();
    stamp_ = stamp;
    parts_.resize(std::max<uint64_t>(parts_.size(), first + count));
    std::fill_n(parts_.begin() + first, count, true);
}

void ModelFile::read(uint64_t offset, uint64_t bytes, uint8_t* blocks) const {
    if (most_delay_microseconds) {
        thread_local std::minstd_rand random(gettid());
        usleep(random() % most_delay_microseconds);
    }
    const uint64_t first = offset / kChecksumBytes;
    const uint64_t count = (offset + bytes + kChecksumBytes - 1) / kChecksumBytes - first;
    FileStamp now = stamp_of(descriptor);
    if (const FileStamp before = now; now == planned || checked->has(now, first, count)) {
        const int error = read_unchecked(offset, bytes, blocks);
        // Writers stamp a file before they change it, so checking afterwards catches a write during the read.
        if ((now = stamp_of(descriptor)) == before) return require(error);
    }
    std::vector<uint64_t> sums(count);
    if (!read_checksums(first, count, sums.data())) {
        const int error = read_unchecked(offset, bytes, blocks);
        now = stamp_of(descriptor);
        now.changed_ns = planned.changed_ns;  // that alone moves with a file's name, mode or links
        if (now == planned) return require(error);
        throw ReadError(path + " was changed or touched before its checksums were recorded; restart pipe");
    }
    for (int pause = 0; pause < kMostWriterPauses; ++pause) {
        if (read_checked(offset, bytes, blocks, sums.data())) return checked->add(now, first, count);
        std::this_thread::sleep_for(kWriterPause);
        const FileStamp before = now;
        if ((now = stamp_of(descriptor)) == before) break;
    }
    throw ReadError(path + " was changed while in use; restart pipe");
}

void ModelFile::read_rows(std::span<const int64_t> offsets, uint64_t bytes, uint8_t* out) const {
    thread_local DiskQueue queue;
    const auto is_as_planned = [this] { return stamp_of(descriptor) == planned; };
    const uint64_t room = bytes / kDiskBlock + 2;  // in blocks, for each row
    const std::unique_ptr<DiskBlock[]> blocks(
        new DiskBlock[room * std::min(offsets.size(), DiskQueue::kDepth)]);
    for (size_t first = 0; first < offsets.size(); first += DiskQueue::kDepth) {
        const auto some = offsets.subspan(first, std::min(offsets.size() - first, DiskQueue::kDepth));
        std::vector<iocb> reads(some.size());
        for (size_t i = 0; i < some.size(); ++i) {
            const uint64_t start = align_down(some[i]);
            reads[i].aio_fildes = descriptor, reads[i].aio_buf = uintptr_t(&blocks[i * room]);
            reads[i].aio_offset = start,
            reads[i].aio_nbytes = align_down(some[i] + bytes + kDiskBlock - 1) - start;
            if (!direct) posix_fadvise(descriptor, start, reads[i].aio_nbytes, POSIX_FADV_WILLNEED);
        }
        // After a change, an error or a short read, `read` finds out what is wrong.
        const bool are_read = direct && is_as_planned() && queue.read_all(reads) && is_as_planned();
        for (size_t i = 0; i < some.size(); ++i) {
            if (!are_read) read(some[i], bytes, blocks[i * room].data);
            std::memcpy(out + (first + i) * bytes,
                        reinterpret_cast<uint8_t*>(&blocks[i * room]) + some[i] % kDiskBlock, bytes);
        }
    }
}

int ModelFile::read_unchecked(uint64_t offset, uint64_t bytes, uint8_t* blocks) const {
    const uint64_t first = align_down(offset), end = align_down(offset + bytes + kDiskBlock - 1);
    int error = 0;
    for (uint64_t reached = first; reached < offset + bytes && !error;) {
        const uint64_t from = direct ? align_down(reached) : reached;  // a short read may end anywhere
        const ssize_t count = pread(descriptor, blocks + (from - first), end - from, from);
        if (count < 0) {
            error = errno == EINTR ? 0 : errno;
        } else if (from + count <= reached) {
            error = ENODATA;
        } else {
            reached = from + count;
        }
    }
    if (forget && !direct) posix_fadvise(descriptor, first, end - first, POSIX_FADV_DONTNEED);
    return error;
}

bool ModelFile::read_checksums(uint64_t first, uint64_t count, uint64_t* sums) const {
    const int table = open(checksums_path.c_str(), O_RDONLY | O_CLOEXEC);
    if (table < 0) return false;
    const ssize_t bytes = pread(table, sums, count * sizeof *sums, first * sizeof *sums);
    close(table);
    return bytes == ssize_t(count * sizeof *sums);
}

// Reads all that the range's checksums cover, and copies the range out if they match.
bool ModelFile::read_checked(uint64_t offset, uint64_t bytes, uint8_t* blocks, const uint64_t* sums) const {
    const uint64_t end = offset + bytes;
    if (end > planned.size) require(ENODATA);
    const uint64_t covered =
        std::min((end + kChecksumBytes - 1) / kChecksumBytes * kChecksumBytes, planned.size);
    const std::unique_ptr<CheckedBytes> buffer(new CheckedBytes);
    for (uint64_t start = offset - offset % kChecksumBytes; start < end; start += sizeof *buffer) {
        const uint64_t length = std::min<uint64_t>(sizeof *buffer, covered - start);
        const int error = read_unchecked(start, length, buffer->data);
        if (error == ENODATA) return false;
        require(error);
        for (uint64_t at = 0; at < length; at += kChecksumBytes)
            if (checksum(buffer->data + at, std::min(kChecksumBytes, length - at)) != *sums++) return false;
        const uint64_t from = std::max(start, offset), to = std::min(start + length, end);
        std::memcpy(blocks + (from - align_down(offset)), buffer->data + (from - start), to - from);
    }
    return true;
}

void ModelFile::require(int error) const {
    if (error) throw ReadError(path + " could not be read: " + std::generic_category().message(error));
}
