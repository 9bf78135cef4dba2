// Blocks one child in each of the system calls that a signal would cut short, until the file named
// by the first argument exists. Then it ends every wait in the proper way, and each child prints
// what its call returned. With a second argument, one more child waits for a FUSE mount there.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char data[1000000];

static void await_sleep(pid_t child) {
    char path[64], state = 'R';
    sprintf(path, "/proc/%d/stat", child);
    while (state == 'R' && usleep(10000) == 0) {
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%*d %*s %c", &state) != 1) exit(1);
        fclose(file);
    }
}

#define WAIT_IN(call) ({ \
    pid_t child = fork(); \
    if (child == 0) { \
        long result = (call); \
        printf("%s: %ld %s\n", #call, result, result < 0 ? strerror(errno) : "ok"); \
        exit(0); \
    } \
    await_sleep(child); \
    child; })

static unsigned long fuse_request(int fuse) {
    if (read(fuse, data, sizeof data) < 0) exit(2);
    return ((struct fuse_in_header *)data)->unique;
}

static void fuse_answer(int fuse, unsigned long request, int error) {
    struct { struct fuse_out_header head; struct fuse_init_out init; } answer = {
        {error ? sizeof answer.head : sizeof answer, -error, request},
        {.major = 7, .minor = 31, .max_write = 4096},
    };
    if (write(fuse, &answer, answer.head.len) < 0) exit(3);
}

int main(int count, char **words) {
    int piped[2], pair[2], stream[2], epoll = epoll_create1(0), semaphore = semget(IPC_PRIVATE, 1, 0600);
    struct epoll_event event = {EPOLLIN};
    struct sembuf take = {0, -1, 0}, give = {0, 1, 0};
    struct timeval limit = {3600};
    sigset_t signals;
    if (pipe(piped) || socketpair(AF_UNIX, SOCK_STREAM, 0, pair) || socketpair(AF_UNIX, SOCK_STREAM, 0, stream)) return 4;
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    epoll_ctl(epoll, EPOLL_CTL_ADD, pair[1], &event);
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigprocmask(SIG_BLOCK, &signals, 0);
    if (write(stream[1], data, 1) != 1) return 5;

    WAIT_IN(write(piped[1], data, sizeof data));
    WAIT_IN(recv(stream[0], data, 2, MSG_WAITALL));
    WAIT_IN(recv(pair[0], data, 1, 0));
    WAIT_IN(epoll_wait(epoll, &event, 1, -1));
    WAIT_IN(semop(semaphore, &take, 1));
    pid_t signalled = WAIT_IN(sigwaitinfo(&signals, 0));
    int fuse = -1;
    unsigned long lookup = 0;
    if (count > 2) {
        fuse = open("/dev/fuse", O_RDWR);
        sprintf(data, "fd=%d,rootmode=40000,user_id=0,group_id=0", fuse);
        if (mkdir(words[2], 0755) || mount("waits", words[2], "fuse", 0, data)) return 6;
        fuse_answer(fuse, fuse_request(fuse), 0);
        sprintf(data, "%s/file", words[2]);
        WAIT_IN(open(data, O_RDONLY));
        lookup = fuse_request(fuse);
    }
    puts("waiting");
    fflush(stdout);
    while (access(words[1], F_OK)) usleep(50000);

    if (count > 2) fuse_answer(fuse, lookup, ENOMEDIUM);
    if (write(stream[1], data, 1) != 1 || write(pair[1], data, 1) != 1 || write(pair[0], data, 1) != 1) return 7;
    semop(semaphore, &give, 1);
    kill(signalled, SIGUSR1);
    close(piped[1]);
    while (read(piped[0], data, sizeof data) > 0) {}
    while (wait(0) > 0) {}
    return semctl(semaphore, 0, IPC_RMID);
}
