#include "paging/model_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

namespace {

bool unchanged(const ModelFile& file) {
    struct stat now;
    return stat(file.path.c_str(), &now) == 0 && now.st_ino == file.inode &&
           uint64_t(now.st_size) == file.size &&
           now.st_mtim.tv_sec * 1'000'000'000LL + now.st_mtim.tv_nsec == file.modified_ns;
}

uint64_t align_down(uint64_t position) { return position / kDiskBlock * kDiskBlock; }

}  // namespace

void ModelFile::read(uint64_t offset, uint64_t bytes, uint8_t* blocks) const {
    if (most_delay_microseconds) {
        thread_local std::minstd_rand random(gettid());
        usleep(random() % most_delay_microseconds);
    }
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
    // Writers stamp a file before they change it, so checking afterwards catches a write during the read.
    if (!unchanged(*this))
        throw ReadError(path + " was changed, replaced or removed while in use; restart pipe");
    if (error) throw ReadError(path + " could not be read: " + std::generic_category().message(error));
}
