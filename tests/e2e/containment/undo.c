// Holds a semaphore that the kernel is to give back when this process ends. CRIU would forget that.
#include <stdio.h>
#include <sys/sem.h>
#include <unistd.h>

int main(void) {
    struct sembuf take = {0, 1, SEM_UNDO};
    if (semop(semget(IPC_PRIVATE, 1, 0600), &take, 1) == 0) {
        puts("holding");
        fflush(stdout);
    }
    pause();
}
