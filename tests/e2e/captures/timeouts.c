// Waits for two seconds in each of the system calls that take a relative timeout. Each child prints
// what its call returned, and whether that was too early.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void handle(int signal) {}

// It never ends if one alarm is lost.
static int many_alarms(void) {
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm, 0);
    for (double end = now() + 2; now() < end; sigwaitinfo(&alarm, 0)) ualarm(10000 + getpid() % 16 * 2000, 0);
    return 0;
}

#define WAIT_IN(call) if (fork() == 0) { \
    double began = now(); \
    long result = (call); \
    printf("%s: %ld %s%s\n", #call, result, result < 0 ? strerror(errno) : "ok", now() - began < 1.95 ? " early" : ""); \
    exit(0); }

int main(void) {
    int pair[2], word = 0;
    struct epoll_event event;
    struct timespec limit = {2};
    struct timeval other_limit = {2};
    sigset_t none;
    sigemptyset(&none);
    signal(SIGALRM, handle);
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return 1;
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &other_limit, sizeof other_limit);
    puts("waiting");
    fflush(stdout);

    WAIT_IN(nanosleep(&limit, 0));
    WAIT_IN(sleep(2));
    WAIT_IN(poll(0, 0, 2000));
    WAIT_IN(select(0, 0, 0, 0, &other_limit));
    WAIT_IN(epoll_wait(epoll_create1(0), &event, 1, 2000));
    WAIT_IN(sigtimedwait(&none, 0, &limit));
    WAIT_IN(syscall(SYS_futex, &word, FUTEX_WAIT, 0, &limit));
    WAIT_IN(recv(pair[0], &word, 1, 0));
    WAIT_IN((alarm(2), pause()));
    for (int each = 0; each < 16; each++) WAIT_IN(many_alarms());
    while (wait(0) > 0) {}
    return fclose(fopen("done", "w"));
}
