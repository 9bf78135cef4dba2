// Locks a part of a file that it has mapped, as SQLite does, and computes. With an argument, it tells
// instead which part another process has locked.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int count, char **words) {
    int file = open("/locked", O_RDWR | O_CREAT, 0600);
    struct flock part = {.l_type = F_WRLCK, .l_start = count > 1 ? 0 : 120, .l_len = count > 1 ? 0 : 8};
    if (mmap(0, 4096, PROT_READ, MAP_SHARED, file, 0) == MAP_FAILED) return 1;
    if (fcntl(file, count > 1 ? F_GETLK : F_SETLK, &part)) return 2;
    printf("%d %ld %ld\n", part.l_type, part.l_start, part.l_len);
    fflush(stdout);
    while (count == 1) {}
}
