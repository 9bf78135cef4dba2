// waits SECONDS NAME...: makes each named wait in a process of its own. Prints how each ended, and
// whether three clocks agree that it took that long.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void ignore(int signal) {}

static struct timespec in(clockid_t clock, int seconds) {
    struct timespec time;
    clock_gettime(clock, &time);
    time.tv_sec += seconds;
    return time;
}

static long wait_in(const char *name, int seconds) {
    struct timespec span = {seconds, 0}, rest;
    struct timespec steady = in(CLOCK_MONOTONIC, seconds), wall = in(CLOCK_REALTIME, seconds);
    struct itimerspec once = {{0, 0}, span};
    struct timeval value = {seconds, 0};
    struct epoll_event event;
    long word = 0;
    sigset_t none;
    sigemptyset(&none);
    signal(SIGALRM, ignore);
#define IS(known) if (!strcmp(name, known))
    IS("sleep") return sleep(seconds);
    IS("nanosleep") return nanosleep(&span, NULL);
    IS("nanosleep-rest") return nanosleep(&span, &rest);
    IS("steady") return clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &steady, NULL);
    IS("wall") return clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &wall, NULL);
    IS("poll") return poll(NULL, 0, seconds * 1000);
    IS("ppoll") return ppoll(NULL, 0, &span, NULL);
    IS("select") return syscall(SYS_select, 0, NULL, NULL, NULL, &value);
    IS("pselect") return pselect(0, NULL, NULL, NULL, &span, NULL);
    IS("epoll") return epoll_wait(epoll_create1(0), &event, 1, seconds * 1000);
    IS("futex") return syscall(SYS_futex, &word, FUTEX_WAIT, 0, &span);
    IS("futex-deadline") return syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, 0, &steady, NULL, -1);
    IS("sigtimedwait") return sigtimedwait(&none, NULL, &span);
    IS("alarm") return alarm(seconds), pause();
    IS("timer") {
        timer_t timer;
        timer_create(CLOCK_MONOTONIC, NULL, &timer);
        return timer_settime(timer, 0, &once, NULL), pause();
    }
    IS("timerfd") {
        int timer = timerfd_create(CLOCK_MONOTONIC, 0);
        return timerfd_settime(timer, 0, &once, NULL), read(timer, &word, 8);
    }
    IS("socket") {
        int ends[2];
        socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
        setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &value, sizeof value);
        return read(ends[0], &word, 1);
    }
    abort();
}

static double now(clockid_t clock) {
    struct timespec time = in(clock, 0);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words) {
    const clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_BOOTTIME, CLOCK_REALTIME};
    int seconds = atoi(words[1]);
    for (int word = 2; word < count; word++) {
        if (fork()) continue;
        double began[3];
        for (int i = 0; i < 3; i++) began[i] = now(clocks[i]);
        long result = wait_in(words[word], seconds);
        printf("%s %ld %s", words[word], result, result < 0 ? strerror(errno) : "");
        for (int i = 0; i < 3; i++) {
            // A wait that stood still while its sandbox was away is late by far more than this.
            double late = now(clocks[i]) - began[i] - seconds;
            late < -0.5 || late > seconds / 3.0 ? printf(" late by %.1f", late) : printf(" in time");
        }
        return puts(""), 0;
    }
    while (wait(NULL) > 0) {}
}
