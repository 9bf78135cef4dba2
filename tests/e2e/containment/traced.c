// A process that traces its child, as a debugger does. CRIU cannot dump either of them.
#include <stdio.h>
#include <sys/ptrace.h>
#include <unistd.h>

int main(void) {
    pid_t child = fork();
    if (child > 0 && ptrace(PTRACE_SEIZE, child, 0, PTRACE_O_EXITKILL) == 0) {
        puts("tracing");
        fflush(stdout);
    }
    pause();
}
