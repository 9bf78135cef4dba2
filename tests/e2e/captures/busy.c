// Keeps every CPU busy with a child that counts until the clock is set. Each child then prints its
// count and the next random number. The argument is the children's real-time priority, or 0.
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    struct sched_param priority = {atoi(words[count - 1])};
    atomic_int *started = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int cpus = sysconf(_SC_NPROCESSORS_ONLN), status, failed = 0;
    for (int cpu = 0; cpu < cpus; cpu++) {
        if (fork()) continue;
        cpu_set_t only = {0};
        CPU_SET(cpu, &only);
        int timer = timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK);
        struct itimerspec never = {.it_value = {1L << 32}};
        unsigned long turns = 0, random;
        if (sched_setaffinity(0, sizeof only, &only)) return 1;
        if (timerfd_settime(timer, TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET, &never, 0)) return 2;
        for (++*started; *started < cpus;) {}
        if (priority.sched_priority && sched_setscheduler(0, SCHED_FIFO, &priority)) return 3;
        if (++*started == 2 * cpus) dprintf(1, "busy\n");
        while (read(timer, &random, sizeof random) < 0 && errno == EAGAIN) turns++;
        if (getrandom(&random, sizeof random, 0) < 0) return 4;
        dprintf(1, "%d:%lu %lx\n", cpu, turns, random);
        return 0;
    }
    while (wait(&status) > 0) failed |= status;
    return failed != 0;
}
