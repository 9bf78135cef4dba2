// Stops a child in `connect`, and lets the kernel finish that connection. Once the file of the
// first argument exists, the child goes on and prints its result.
#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct sockaddr_in place = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, own;
    socklen_t size = sizeof place;
    int listener = socket(AF_INET, SOCK_STREAM, 0), first = socket(AF_INET, SOCK_STREAM, 0);
    int second = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&place, size) || listen(listener, 0)) return 1;
    // This fills the listener's queue, so that the next connection has to wait.
    if (getsockname(listener, (void *)&place, &size) || connect(first, (void *)&place, size)) return 2;
    poll(&(struct pollfd){listener, POLLIN}, 1, -1);
    int child = fork();
    if (!child) return dprintf(1, "connect: %d\n", connect(second, (void *)&place, size) ? errno : 0) < 0;
    while (!getsockname(second, (void *)&own, &size) && !own.sin_port) usleep(1000);
    kill(child, SIGSTOP);
    waitpid(child, 0, WUNTRACED);
    if (accept(listener, 0, 0) < 0 || accept(listener, 0, 0) < 0) return 3;
    dprintf(1, "ready\n");
    while (access(argv[1], F_OK)) usleep(10000);
    kill(child, SIGCONT);
    wait(0);
}
